//! Lists the plain values in a pickle. Nothing in it is built or run.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PickleValue<'a> {
    Number(i64),
    Flag(bool),
    /// Text or bytes, and where they are in the file.
    Text(usize, &'a [u8]),
}

const STOP: u8 = b'.';

/// For the binary protocols, 2 to 5. The names are those of Python's `pickletools`.
pub fn scan(file: &[u8]) -> Result<Vec<PickleValue<'_>>, String> {
    let mut rest = file;
    let mut values = Vec::new();
    if !file.starts_with(&[0x80]) {
        return Err("it is not a pickle".into());
    }
    loop {
        let at = file.len() - rest.len();
        match take(&mut rest, 1)?[0] {
            STOP => return Ok(values),
            // BININT1, BININT2, BININT
            b'K' => values.push(PickleValue::Number(number(&mut rest, 1)? as i64)),
            b'M' => values.push(PickleValue::Number(number(&mut rest, 2)? as i64)),
            b'J' => values.push(PickleValue::Number((number(&mut rest, 4)? as i32).into())),
            // NEWTRUE, NEWFALSE
            code @ (0x88 | 0x89) => values.push(PickleValue::Flag(code == 0x88)),
            // Strings, bytes and Unicode, after a length of one, four or eight bytes.
            code @ (b'U' | b'C' | 0x8c | b'T' | b'B' | b'X' | 0x8d | 0x8e | 0x96) => {
                let width = match code {
                    b'U' | b'C' | 0x8c => 1,
                    b'T' | b'B' | b'X' => 4,
                    _ => 8,
                };
                let length = number(&mut rest, width)? as usize;
                values.push(PickleValue::Text(at + 1 + width, take(&mut rest, length)?));
            }
            // PROTO, BINPUT, BINGET; LONG_BINPUT, LONG_BINGET; FRAME
            0x80 | b'q' | b'h' => drop(take(&mut rest, 1)?),
            b'r' | b'j' => drop(take(&mut rest, 4)?),
            0x95 => drop(take(&mut rest, 8)?),
            // GLOBAL names a module and a class, each on a line.
            b'c' => rest = rest.splitn(3, |&byte| byte == b'\n').nth(2).unwrap_or_default(),
            // These build containers and objects, and have no argument.
            b'('
            | b')'
            | b']'
            | b'}'
            | b'a'
            | b'b'
            | b'e'
            | b's'
            | b't'
            | b'u'
            | b'N'
            | b'R'
            | 0x85..=0x87
            | 0x93
            | 0x94 => {}
            code => return Err(format!("byte {at} is the unexpected instruction {code:#04x}")),
        }
    }
}

fn take<'a>(rest: &mut &'a [u8], length: usize) -> Result<&'a [u8], String> {
    rest.split_off(..length).ok_or_else(|| "it is cut off".into())
}

fn number(rest: &mut &[u8], width: usize) -> Result<u64, String> {
    Ok(take(rest, width)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_is_an_error_or_other_values_but_never_reads_outside() {
        let file =
            b"\x80\x02}q\x01(U\x01aq\x02]q\x03(K\x06M\x01\x01ecos\nsystem\n\x89T\x02\0\0\0hiu.";
        let expected = [
            PickleValue::Text(8, b"a"),
            PickleValue::Number(6),
            PickleValue::Number(257),
            PickleValue::Flag(false),
            PickleValue::Text(38, b"hi"),
        ];
        assert_eq!(scan(file).unwrap(), expected);
        assert!((0..file.len()).all(|length| scan(&file[..length]).is_err()));
        for (at, byte) in (0..file.len()).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
            let mut damaged = *file;
            damaged[at] = byte;
            for value in scan(&damaged).unwrap_or_default() {
                assert!(
                    !matches!(value, PickleValue::Text(at, text) if !damaged[at..].starts_with(text))
                );
            }
        }
    }
}
