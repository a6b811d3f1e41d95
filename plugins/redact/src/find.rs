//! Where the secrets in a line are.

use std::ops::Range;

use memchr::memchr2_iter;

fn is_letter(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || !byte.is_ascii()
}

/// Also in a URL, where the at sign is `%40`.
pub fn emails(text: &[u8], found: &mut Vec<Range<usize>>) {
    const MAX_PART: usize = 255;
    for at in memchr2_iter(b'@', b'%', text).filter(|at| text[*at] == b'@' || text[*at..].starts_with(b"%40")) {
        let local = text[..at]
            .iter()
            .rev()
            .take(MAX_PART)
            .take_while(|byte| is_letter(byte) || b"._%+-".contains(byte))
            .count();
        let after = at + if text[at] == b'@' { 1 } else { 3 };
        let run =
            text[after..].iter().take(MAX_PART).take_while(|byte| is_letter(byte) || b".-".contains(byte)).count();
        let domain =
            &text[after..after + text[after..after + run].iter().rposition(is_letter).map_or(0, |last| last + 1)];
        let top = domain.iter().rposition(|byte| *byte == b'.').filter(|dot| *dot > 0).map(|dot| &domain[dot + 1..]);
        if local > 0 && top.is_some_and(|top| top.len() >= 2 && !top[0].is_ascii_digit()) {
            found.push(at - local..after + domain.len());
        }
    }
}

/// 13 to 19 digits, whole or in groups, that begin as cards do and have a right check digit.
pub fn cards(text: &[u8], found: &mut Vec<Range<usize>>) {
    const SHORTEST: usize = 13;
    let is_part = |byte: &u8| byte.is_ascii_digit() || matches!(byte, b' ' | b'-');
    // Any card covers one in every thirteen bytes.
    let mut probe = SHORTEST - 1;
    while probe < text.len() {
        if is_part(&text[probe]) {
            let start = probe - text[..probe].iter().rev().take_while(|byte| is_part(byte)).count();
            probe += text[probe..].iter().take_while(|byte| is_part(byte)).count();
            let mut from = start;
            while from + SHORTEST <= probe {
                let begins = matches!(text[from], b'2'..=b'6') && (from == start || !text[from - 1].is_ascii_digit());
                let size = begins.then(|| card_size(&text[from..probe])).flatten();
                found.extend(size.map(|size| from..from + size));
                from += size.unwrap_or(1);
            }
        }
        probe += SHORTEST;
    }
}

/// The longest run of whole groups at the start of `text` that is a card.
fn card_size(text: &[u8]) -> Option<usize> {
    let (mut digits, mut count, mut end, mut longest) = ([0; 19], 0, 0, None);
    for group in text.split(|byte| !byte.is_ascii_digit()).take_while(|group| !group.is_empty()) {
        let Some(room) = digits.get_mut(count..count + group.len()) else { break };
        room.copy_from_slice(group);
        (count, end) = (count + group.len(), end + group.len() + 1);
        if count >= 13 && has_check_digit(&digits[..count]) {
            longest = Some(end - 1);
        }
        // Only a card's last group is this short; dates and counts are not cards.
        if group.len() < 4 {
            break;
        }
    }
    longest
}

/// Luhn's formula.
fn has_check_digit(digits: &[u8]) -> bool {
    let weighted =
        digits.iter().rev().zip([1, 2].into_iter().cycle()).map(|(digit, weight)| u32::from(digit - b'0') * weight);
    weighted.map(|product| product / 10 + product % 10).sum::<u32>() % 10 == 0
}

pub fn tokens(text: &[u8], found: &mut Vec<Range<usize>>) {
    const WORD: &[u8] = b"bearer ";
    let is_word = |at: &usize| text[*at..].get(..WORD.len()).is_some_and(|word| word.eq_ignore_ascii_case(WORD));
    for at in memchr2_iter(b'b', b'B', text).filter(is_word).filter(|at| *at == 0 || !is_letter(&text[at - 1])) {
        let start = text.len() - text[at + WORD.len()..].trim_ascii_start().len();
        let size =
            text[start..].iter().take_while(|byte| byte.is_ascii_alphanumeric() || b"-._~+/=%".contains(byte)).count();
        found.extend((size > 0).then_some(start..start + size));
    }
}
