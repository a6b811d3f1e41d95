//! Kids' file: `key value;` statements and `name { }` blocks.

use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use regex::Regex;

use crate::migrate::{Keys, MAX_DEPTH, Remarks};

static TOKEN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r##"#.*|"[^"\n]*"|'[^'\n]*'|[;{}]|[^\s;{}#]+"##).expect("a valid pattern"));

pub struct Block<'r> {
    /// The words before its brace, in lower case.
    pub head: Vec<String>,
    pub keys: Keys<'r>,
    pub blocks: Vec<Block<'r>>,
}

pub fn parse<'r>(text: &str, remarks: &'r Remarks) -> Result<Block<'r>> {
    let tokens =
        text.lines().zip(1..).flat_map(|(text, line)| TOKEN.find_iter(text).map(move |it| (it.as_str(), line)));
    block(&["the file"], 1, &mut tokens.filter(|(token, _)| !token.starts_with('#')), remarks, 0)
}

fn block<'a, 'r>(
    head: &[&str],
    first_line: usize,
    tokens: &mut impl Iterator<Item = (&'a str, usize)>,
    remarks: &'r Remarks,
    depth: usize,
) -> Result<Block<'r>> {
    ensure!(depth <= MAX_DEPTH, "line {first_line}: blocks nest over {MAX_DEPTH} deep");
    let (keys, head) = (Keys::new(&head.join(" "), first_line, remarks), head.iter().map(|word| word.to_lowercase()));
    let (mut own, mut words, mut line) =
        (Block { head: head.collect(), keys, blocks: Vec::new() }, Vec::<&str>::new(), 0);
    loop {
        match (tokens.next(), &words[..]) {
            (Some((";", _)), []) => {}
            (Some((";", _)), [key, values @ ..]) => {
                // It is given once for each class of client.
                let named = 1 + usize::from(key.eq_ignore_ascii_case("nlimit") && !values.is_empty());
                let (key, value) = (words[..named].join(" "), words[named..].join(" "));
                own.keys.insert(&key.replace(' ', "."), &key, &value, line);
                words.clear();
            }
            (Some(("{", _)), [_, ..]) => {
                own.blocks.push(block(&std::mem::take(&mut words), line, tokens, remarks, depth + 1)?)
            }
            (Some(("}", _)), []) if depth > 0 => return Ok(own),
            (None, []) if depth == 0 => return Ok(own),
            (None, []) => bail!("line {first_line}: this block is not closed; add a }}"),
            (Some((brace @ ("{" | "}"), at)), []) => bail!("line {at}: this {brace} belongs to no block"),
            (Some((word, at)), _) if word != "}" && (words.is_empty() || at == line) => {
                (line, ()) = (at, words.push(word))
            }
            _ => bail!("line {line}: this statement does not end; add a ;, or is the file not Kids'?"),
        }
    }
}
