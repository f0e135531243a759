//! Splits PEM input into sections.
//!
//! The parser of rustls skips a section whose first line it does not recognize, such as one after a
//! byte-order mark. This module returns every section in canonical form, or an error.
//!
//! An error message is a predicate for the caller's subject, such as "the CA bundle". It never
//! quotes the input, which may contain a private key.

use rustls::pki_types::pem::PemObject;

const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";
const DASHES: &str = "-----";

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Section {
    /// The type of the contents, such as `CERTIFICATE`.
    pub label: String,
    /// The number of the `BEGIN` line, from 1.
    pub line_number: usize,
    /// The lines between `BEGIN` and `END`, each trimmed and followed by a line feed.
    pub body: String,
}

impl Section {
    pub fn to_pem(&self) -> String {
        let Self { label, body, .. } = self;
        format!("{BEGIN}{label}{DASHES}\n{body}{END}{label}{DASHES}\n")
    }

    pub fn decode<T: PemObject>(&self) -> Result<T, String> {
        T::from_pem_slice(self.to_pem().as_bytes()).map_err(|_| self.describe_corruption())
    }

    pub fn describe_corruption(&self) -> String {
        format!("has a corrupt PEM section at line {}: export the file again", self.line_number)
    }
}

/// Returns at least one section. Text between sections is ignored.
pub(super) fn split_sections(input: &[u8]) -> Result<Vec<Section>, String> {
    let mut sections = Vec::new();
    let mut open_section: Option<Section> = None;
    for (line_number, line) in split_lines(input) {
        let begin_label = parse_boundary(&line, BEGIN);
        let end_label = parse_boundary(&line, END);
        if let Some(section) = open_section.take_if(|section| end_label == Some(&section.label)) {
            sections.push(section);
        } else if let (None, Some(label)) = (&open_section, begin_label) {
            open_section = Some(Section { label: label.into(), line_number, body: String::new() });
        } else if resembles_boundary(&line) {
            return Err(format!(
                "has a malformed or unpaired BEGIN or END at line {line_number}: \
                 PEM needs each on a line of its own, between five hyphens"
            ));
        } else if let Some(section) = &mut open_section {
            section.body.extend([&line, "\n"]);
        }
    }
    match open_section {
        Some(Section { line_number, .. }) => {
            Err(format!("is truncated: the PEM section at line {line_number} has no END line"))
        }
        None if sections.is_empty() => Err(describe_other_format(input).to_owned()),
        None => Ok(sections),
    }
}

/// Returns each trimmed line that is not empty, with its number.
fn split_lines(input: &[u8]) -> Vec<(usize, String)> {
    // PEM is ASCII. Dropping every other byte removes byte-order marks, the padding of UTF-16, and
    // the non-ASCII text that `openssl pkcs12` prints between sections in no fixed encoding.
    let ascii_bytes = input.iter().filter(|byte| matches!(byte, 1..=127));
    let text: String = ascii_bytes.map(|&byte| char::from(byte)).collect();
    let mut lines = Vec::new();
    for (line_number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\r', '\n'])) {
        if line.trim_start().starts_with('#') {
            continue;
        }
        // Concatenating files that lack a final line break puts an END and a BEGIN on one line.
        let line = line.replace("----------BEGIN ", "-----\n-----BEGIN ");
        let parts = line.lines().map(str::trim).filter(|part| !part.is_empty());
        lines.extend(parts.map(|part| (line_number, part.to_owned())));
    }
    lines
}

/// Returns the label of a well-formed line that starts with `prefix`.
fn parse_boundary<'a>(line: &'a str, prefix: &str) -> Option<&'a str> {
    let label = line.strip_prefix(prefix)?.strip_suffix(DASHES)?;
    // OpenSSL accepts this older name too.
    let label = if label == "X509 CERTIFICATE" { "CERTIFICATE" } else { label };
    label.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b' ')).then_some(label)
}

fn resembles_boundary(line: &str) -> bool {
    let line = line.to_ascii_uppercase();
    let fragments = ["--BEGIN", "--END", "BEGIN CERTIFICATE", "BEGIN X509"];
    fragments.iter().any(|fragment| line.contains(fragment))
}

/// Names the format of an input that has no PEM section, and the command that converts it.
fn describe_other_format(input: &[u8]) -> &'static str {
    const ASN1_SEQUENCE: u8 = 0x30;
    const ASN1_INTEGER: u8 = 0x02;
    const PKCS12_VERSION: [u8; 3] = [ASN1_INTEGER, 1, 3];
    const JKS_MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];

    let is_asn1 = input.starts_with(&[ASN1_SEQUENCE]) && input.contains(&ASN1_INTEGER);
    // The version follows the sequence's tag and its length, which takes up to 4 bytes.
    if is_asn1 && input.array_windows().take(6).any(|bytes| *bytes == PKCS12_VERSION) {
        "is PKCS#12, not PEM: convert it with `openssl pkcs12 -nodes -in FILE -out FILE.pem`"
    } else if is_asn1 {
        "is DER, not PEM: convert it with `openssl x509 -inform der -in FILE -out FILE.pem`, \
         or with `openssl pkey` and the same options if it is a key"
    } else if input.starts_with(&JKS_MAGIC) {
        "is a Java keystore, not PEM: convert it with `keytool -importkeystore -deststoretype \
         pkcs12`, and then with `openssl pkcs12 -nodes`"
    } else if input.trim_ascii().is_empty() {
        "is empty"
    } else {
        "is not PEM: it has no -----BEGIN line"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = "-----BEGIN CERTIFICATE-----\nAAAA\nBBBB\n-----END CERTIFICATE-----\n";
    const SECOND: &str = "-----BEGIN X509 CRL-----\nCCCC\n-----END X509 CRL-----\n";

    fn canonicalize(input: &[u8]) -> Result<String, String> {
        Ok(split_sections(input)?.iter().map(Section::to_pem).collect())
    }

    fn encode_variants(text: &str) -> [Vec<u8>; 9] {
        let with_bom = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        [
            text.into(),
            text.trim_end().into(),
            text.replace('\n', "\r").into(),
            text.replace('\n', " \n\n\t").into(),
            text.replace("N CERT", "N X509 CERT").replace("D CERT", "D X509 CERT").into(),
            [b"\nBag Attributes\n    friendlyName: B\xfcro\n", text.as_bytes()].concat(),
            with_bom.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            with_bom.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            with_bom.into(),
        ]
    }

    #[test]
    fn concatenated_files_keep_every_section_in_any_encoding() {
        for first in encode_variants(FIRST) {
            for second in encode_variants(SECOND) {
                let input = [&first[..], &second].concat();
                assert_eq!(canonicalize(&input), Ok(format!("{FIRST}{SECOND}")), "{input:?}");
            }
        }
    }

    #[test]
    fn commented_out_section_is_ignored() {
        let commented_out: String = FIRST.lines().map(|line| format!("# {line}\n")).collect();
        assert_eq!(canonicalize((commented_out + SECOND).as_bytes()).as_deref(), Ok(SECOND));
    }

    #[test]
    fn deleting_a_range_of_one_boundary_line_never_drops_a_section_silently() {
        let input = format!("{FIRST}{SECOND}{FIRST}");
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5_000 {
            let mut lines: Vec<_> = input.lines().map(str::to_owned).collect();
            let line = &mut lines[rng.choice([0, 3, 4, 6, 7, 10]).unwrap()];
            let start = rng.usize(..line.len());
            line.drain(start..rng.usize(start..=line.len()));
            let damaged = lines.join("\n");
            if let Ok(sections) = split_sections(damaged.as_bytes()) {
                assert_eq!(sections.len(), 3, "{damaged}");
            }
        }
    }

    #[test]
    fn malformed_input_error_names_the_cause() {
        for (input, expected) in [
            (&b" \n"[..], "is empty"),
            (b"0 certificates", "no -----BEGIN line"),
            (&FIRST.as_bytes()[..35], "line 1 has no END"),
            (format!("{SECOND}ca: {FIRST}").as_bytes(), "BEGIN or END at line 4"),
            (FIRST.replace('\n', "\\n").as_bytes(), "a line of its own"),
            (FIRST.replace("-----", "\u{2014}\u{2013}").as_bytes(), "five hyphens"),
            (b"\x30\x82\x01\x18\x30\x81\xbf\x02\x14", "openssl x509 -inform der"),
            (b"\x30\x82\x04\x10\x02\x01\x03\x30", "openssl pkcs12 -nodes"),
            (b"\x30\x80\x02\x01\x03\x30", "openssl pkcs12 -nodes"),
            (b"\xfe\xed\xfe\xed\0\0\0\x02", "keytool"),
        ] {
            let error = canonicalize(input).unwrap_err();
            assert!(error.contains(expected), "{input:?}: {error}");
        }
    }
}
