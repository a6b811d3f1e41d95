//! LEB128 numbers and length-prefixed bytes. Readers return `None` on anything malformed.

#[inline]
pub fn put_number(out: &mut Vec<u8>, mut number: usize) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

#[inline]
pub fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_number(out, bytes.len());
    out.extend_from_slice(bytes);
}

/// A length or a count within a frame.
#[inline]
pub fn take_number(input: &mut &[u8]) -> Option<usize> {
    take_varint(input).filter(|number| *number < 1 << 28).map(|number| number as usize)
}

/// Any 64-bit number, as Avro and Protocol Buffers have them.
#[inline]
pub fn take_varint(input: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = *input.split_off_first()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

/// Zigzagged, so that small negative numbers are short too.
#[inline]
pub fn put_signed(out: &mut Vec<u8>, number: i64) {
    put_number(out, (number << 1 ^ number >> 63) as usize);
}

#[inline]
pub fn take_signed(input: &mut &[u8]) -> Option<i64> {
    take_varint(input).map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

#[inline]
pub fn take_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take_number(input)?;
    input.split_off(..length)
}

#[inline]
pub fn take_array<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}
