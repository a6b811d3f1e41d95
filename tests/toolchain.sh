# shellcheck shell=bash
# Installs what the tests need, once, outside the checkout. Source it.

TOOLS=${EDGE_AGENT_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/edge-agent}

# need_packages PACKAGE...: Debian packages.
need_packages() {
  local package missing=() sudo=()
  if ! command -v apt-get >/dev/null; then
    echo "no apt-get here; the tests assume the equivalents of: $*" >&2
    return
  fi
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# need_python_packages REQUIREMENT...: into a virtual environment, which goes on PATH.
need_python_packages() {
  [ -x "$TOOLS/python/bin/pip" ] || python3 -m venv "$TOOLS/python" ||
    { need_packages python3-venv && python3 -m venv "$TOOLS/python"; }
  "$TOOLS/python/bin/pip" install --quiet --disable-pip-version-check "$@"
  export PATH=$TOOLS/python/bin:$PATH
}

# need_conda_packages DIR WHAT PACKAGE...: from conda-forge, into a directory under TOOLS.
need_conda_packages() {
  local conda
  conda=$(command -v micromamba mamba conda | head -n 1) || true
  if [ -z "$conda" ]; then
    echo "the tests need $2: install it or micromamba, and run this again" >&2
    return 1
  fi
  "$conda" create -y -q -p "$TOOLS/$1" -c conda-forge "${@:3}"
}

# Puts on PATH what builds and checks JavaScript. Debian 12's Node.js is too old, so conda-forge's stands in.
need_js_tools() {
  local packages=(@bytecodealliance/componentize-js@0.23.0 @bytecodealliance/jco@1.42.0
    @eslint/js@10.0.1 @types/node@20.19.43 eslint@10.17.0 globals@17.15.1 prettier@3.10.3 typescript@7.1.2)
  export PATH=$TOOLS/nodejs/bin:$PATH
  if ! printf '%s\n' v20.19 "$(node --version 2>/dev/null)" | sort -CV || ! command -v npm >/dev/null; then
    need_conda_packages nodejs "Node.js 20.19 or later" nodejs=22.13.0
  fi
  if [ "$(cat "$TOOLS/node/installed" 2>/dev/null)" != "${packages[*]}" ]; then
    npm install --prefix "$TOOLS/node" --save-exact --no-audit --no-fund --loglevel=error "${packages[@]}"
    echo "${packages[*]}" >"$TOOLS/node/installed"
  fi
  export PATH=$TOOLS/node/node_modules/.bin:$PATH
}

# All that sdk/check and the SDKs' end-to-end tests use.
need_sdk_tools() {
  need_rust_for_wasm
  need_packages clang lld wasi-libc libclang-rt-dev-wasm32 clang-format clang-tidy
  need_python_packages componentize-py==0.25.1 mypy==2.5.0 ruff==0.17.8
  need_js_tools
}

# Sets GUEST_RUSTC to a compiler that has the WebAssembly target: rustup's, else conda-forge's.
need_rust_for_wasm() {
  local target=wasm32-unknown-unknown
  GUEST_RUSTC=rustc
  if [ ! -d "$(rustc --print target-libdir --target $target)" ]; then
    if [ -x "$TOOLS/rust-wasm/bin/rustc" ] || ! timeout 300 rustup target add $target 2>/dev/null; then
      GUEST_RUSTC=$TOOLS/rust-wasm/bin/rustc
    fi
  fi
  if ! command -v "$GUEST_RUSTC" >/dev/null; then
    need_conda_packages rust-wasm "Rust's $target target" rust=1.96.0 rust-std-$target=1.96.0
  fi
  export GUEST_RUSTC
}

# Sets DEBIAN_ROOT to a Debian that boots with systemd, for containers. It takes root.
need_debian_root() {
  need_packages debootstrap systemd-container
  export DEBIAN_ROOT=$TOOLS/debian
  [ ! -e "$DEBIAN_ROOT/ready" ] || return 0
  local mirror
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | head -n 1)
  rm -rf "$DEBIAN_ROOT"
  debootstrap --variant=minbase --include=systemd,systemd-sysv,dbus bookworm "$DEBIAN_ROOT" ${mirror:+"$mirror"} >/dev/null
  touch "$DEBIAN_ROOT/ready"
}

# Sets HADOOP_JARS to Hadoop's and Thrift's own readers. PySpark is the one package that has them.
need_hadoop() {
  command -v javac >/dev/null || need_packages default-jdk-headless
  export HADOOP_JARS=$TOOLS/spark/pyspark/jars
  [ ! -d "$HADOOP_JARS" ] || return 0
  need_python_packages setuptools wheel
  pip install --quiet --disable-pip-version-check --no-deps --no-compile --target "$TOOLS/spark" pyspark==2.4.8
}

# Puts promtool on PATH. It is unpacked, since installing its package would start a server.
need_promtool() {
  export PATH=$TOOLS/prometheus/usr/bin:$PATH
  command -v promtool >/dev/null && return
  mkdir -p "$TOOLS/prometheus"
  need_packages ca-certificates
  (cd "$TOOLS/prometheus" && { apt-get download -qq prometheus || { apt-get update -qq && apt-get download -qq prometheus; }; } && dpkg -x ./*.deb .)
}

# The clients and servers of Scribe, Flume and Kids, and OpenTelemetry's.
need_counterparts() {
  need_hadoop
  need_packages thrift-compiler redis-tools
  need_python_packages thrift==0.25.0 redis==8.2.1 facebook-scribe-py3==0.1.1 \
    opentelemetry-sdk==1.46.2 opentelemetry-exporter-otlp-proto-http==1.46.2
}

# HDFS from Hadoop's jars, a Kerberos KDC, MinIO, and librdkafka for its mock cluster.
need_servers() {
  need_hadoop
  need_packages kcat libgssapi-krb5-2 libjersey1-core-java libjersey1-server-java libjersey1-servlet-java libjsr311-api-java
  need_python_packages confluent-kafka==2.16.2 minio
  export PATH=$PATH:$TOOLS/minio/bin:$TOOLS/kerberos/bin:$TOOLS/kerberos/sbin WITH_SERVERS=1
  command -v minio >/dev/null || need_conda_packages minio MinIO minio-server=2025.01.20.14.49.07
  command -v krb5kdc >/dev/null || need_conda_packages kerberos "MIT Kerberos" krb5=1.22.2
}

need_cargo_deny() {
  export PATH=$PATH:$TOOLS/cargo-deny/bin
  command -v cargo-deny >/dev/null || need_conda_packages cargo-deny cargo-deny cargo-deny=0.19.0
}
