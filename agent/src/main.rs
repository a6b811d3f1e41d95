fn main() -> std::process::ExitCode {
    // Named here alone, so that building under another version recompiles only this file.
    edge_agent::cli::main(option_env!("EDGE_AGENT_VERSION").unwrap_or(env!("CARGO_PKG_VERSION")))
}
