//! Numbers and names as people type them.

/// Reads decimal, or hex or binary with its prefix.
pub fn parse_number(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    let (radix, digits) = match text.split_at_checked(2) {
        Some(("0x", digits)) => (16, digits),
        Some(("0b", digits)) => (2, digits),
        _ => (10, text.as_str()),
    };
    u64::from_str_radix(digits, radix).ok()
}

/// An opcode's name in our spelling. The specification's and Linux's are longer.
pub(crate) fn opcode_name(text: &str) -> String {
    let name = text.trim().to_ascii_uppercase().replace(['-', ' '], "_");
    let spellings = [
        ("RDMA_", ""),
        ("ACKNOWLEDGE", "ACK"),
        ("WITH_IMMEDIATE", "IMM"),
        ("WITH_INVALIDATE", "INV"),
    ];
    spellings.iter().fold(name, |name, (long, short)| name.replace(long, short))
}
