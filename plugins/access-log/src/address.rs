//! Takes the host part out of client addresses.

use std::io::Write;
use std::net::Ipv6Addr;

/// Copies a line, masking each address that stands before the identity and time fields. That
/// covers a virtual host in front of the client, and a list of forwarded addresses.
pub fn mask_client(line: &[u8], out: &mut Vec<u8>) {
    const MOST_FIELDS: usize = 16;
    // Nearly every line begins so, and one pass does for it.
    if let Some((kept, end)) = v4(line).filter(|(_, end)| line[*end..].starts_with(b" - ")) {
        out.extend_from_slice(&line[..kept]);
        out.push(b'0');
        return out.extend_from_slice(&line[end..]);
    }
    let mut rest = line;
    for _ in 0..MOST_FIELDS {
        let field = &rest[..rest.iter().position(|byte| matches!(byte, b' ' | b'\t' | b',')).unwrap_or(rest.len())];
        if field == b"-" || field.starts_with(b"\"") || field.len() == rest.len() && field.is_empty() {
            break;
        }
        if mask_v4(field, out).or_else(|| mask_v6(field, out)).is_none() {
            if field.starts_with(b"[") {
                break;
            }
            out.extend_from_slice(field);
        }
        out.extend(rest.get(field.len()));
        rest = rest.get(field.len() + 1..).unwrap_or_default();
    }
    out.extend_from_slice(rest);
}

/// Where the last octet of the address that `text` begins with starts, and where it ends.
fn v4(text: &[u8]) -> Option<(usize, usize)> {
    let (mut dots, mut last, mut end) = (0, 0, 0);
    for byte in text.iter().take_while(|byte| matches!(byte, b'0'..=b'9' | b'.')) {
        let is_dot = *byte == b'.';
        (dots, last, end) = (dots + usize::from(is_dot), if is_dot { end + 1 } else { last }, end + 1);
    }
    (dots == 3 && (1..=3).contains(&(end - last))).then_some((last, end))
}

fn mask_v4(field: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let (kept, end) = v4(field).filter(|(_, end)| matches!(field[*end..], [] | [b':', ..]))?;
    out.extend_from_slice(&field[..kept]);
    out.push(b'0');
    out.extend_from_slice(&field[end..]);
    Some(())
}

fn mask_v6(field: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let bare = field.strip_prefix(b"[").unwrap_or(field);
    let (address, after) =
        bare.split_at(bare.iter().position(|byte| matches!(byte, b']' | b'%')).unwrap_or(bare.len()));
    let address: Ipv6Addr = str::from_utf8(address).ok()?.parse().ok()?;
    out.extend_from_slice(&field[..field.len() - bare.len()]);
    write!(out, "{}", Ipv6Addr::from_bits(address.to_bits() >> 80 << 80)).ok()?;
    out.extend_from_slice(after);
    Some(())
}
