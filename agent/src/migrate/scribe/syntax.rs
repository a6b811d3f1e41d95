//! Scribe's file: `key=value` lines within `<blocks>`.

use anyhow::{Result, ensure};

use crate::migrate::{Keys, MAX_DEPTH, Remarks, Verdict};

pub struct Block<'r> {
    pub name: String,
    pub keys: Keys<'r>,
    pub blocks: Vec<Block<'r>>,
}

pub fn parse<'r>(text: &str, remarks: &'r Remarks) -> Result<Block<'r>> {
    let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default().trim()).zip(1..);
    block("the file", 1, &mut lines.filter(|(line, _)| !line.is_empty()), remarks, 0)
}

fn block<'a, 'r>(
    name: &str,
    line: usize,
    lines: &mut impl Iterator<Item = (&'a str, usize)>,
    remarks: &'r Remarks,
    depth: usize,
) -> Result<Block<'r>> {
    ensure!(depth <= MAX_DEPTH, "line {line}: blocks nest over {MAX_DEPTH} deep; is a closing line missing?");
    let mut own = Block { name: name.to_lowercase(), keys: Keys::new(name, line, remarks), blocks: Vec::new() };
    while let Some((text, line)) = lines.next() {
        if text.starts_with("</") {
            ensure!(depth > 0, "line {line}: {text} closes nothing, so Scribe read no further; remove it");
            return Ok(own);
        } else if let Some((name, _)) = text.strip_prefix('<').and_then(|rest| rest.split_once('>')) {
            own.blocks.push(block(&format!("<{}>", name.trim()), line, lines, remarks, depth + 1)?);
        } else if let Some((key, value)) = text.split_once('=') {
            own.keys.insert(key.trim(), key.trim(), value.trim(), line);
        } else {
            remarks.add(Verdict::NotNeeded, line, text, "Scribe skips a line that has no =");
        }
    }
    if depth > 0 {
        remarks.add(
            Verdict::Note,
            line,
            name,
            "it is not closed, or a block in it is not, so it runs to the file's end",
        );
    }
    Ok(own)
}

impl<'r> Block<'r> {
    /// The last of that name counts.
    pub fn child(&mut self, name: &str) -> Option<Block<'r>> {
        let at = self.blocks.iter().rposition(|block| block.name == format!("<{name}>"))?;
        Some(self.blocks.remove(at))
    }

    pub fn dismiss_all(&mut self, reason: &str) {
        self.keys.dismiss("*", reason);
        self.blocks.iter_mut().for_each(|block| block.dismiss_all(reason));
    }

    /// Gives each store the `type::key` keys of the nearest block above it that has them.
    pub fn pass_down(&mut self) {
        self.blocks.iter_mut().for_each(Block::pass_down);
        self.blocks.iter_mut().for_each(|block| block.inherit(&mut self.keys));
        self.keys.dismiss("*::*", "no store of that type inherits it");
    }

    fn inherit(&mut self, from: &mut Keys) {
        let prefix = format!("{}::", self.keys.peek("type").unwrap_or_default().to_lowercase());
        self.keys.inherit(from, &prefix);
        self.blocks.iter_mut().for_each(|block| block.inherit(from));
    }

    /// As C reads it: `010` is 8, and what follows the digits is ignored.
    pub fn number(&mut self, key: &str) -> Option<i64> {
        let mut ignored = false;
        let number = self.keys.parsed(key, "a whole number", |text| {
            let (radix, digits) = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
                Some(digits) => (16, digits),
                None => (if text.starts_with('0') { 8 } else { 10 }, text),
            };
            let end = digits.find(|c: char| !c.is_digit(radix)).unwrap_or(digits.len());
            ignored = end < digits.len();
            i64::from_str_radix(&digits[..end], radix).ok()
        })?;
        if ignored {
            self.keys.remark(Verdict::Note, key, format_args!("Scribe reads it as {number}, and so it is translated"));
        }
        Some(number)
    }
}
