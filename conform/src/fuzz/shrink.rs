//! Taking away all that a failure does not need: rounds, then statements, then fields.

use super::round::{Line, Round};

/// `fails` is true of `rounds`, and stays so.
pub(super) fn shrink(rounds: &mut Vec<Round>, fails: &mut dyn FnMut(&[Round]) -> bool) {
    thin(rounds, |all| all, 0, fails);
    for round in 0..rounds.len() {
        thin(rounds, |all| &mut all[round].lines, 0, fails);
        for line in 0..rounds[round].lines.len() {
            thin(rounds, |all| &mut all[round].lines[line].words, Line::HEAD, fails);
        }
        // With a field gone, a statement may be needed no more.
        thin(rounds, |all| &mut all[round].lines, 0, fails);
        if !rounds[round].is_guarded {
            thin(rounds, |all| &mut all[round].qp.words, Line::HEAD, fails);
        }
    }
}

/// Tries the list without each half, then each quarter, and so on. Its first `kept` stay.
fn thin<T>(
    rounds: &mut Vec<Round>,
    list: impl Fn(&mut Vec<Round>) -> &mut Vec<T>,
    kept: usize,
    fails: &mut dyn FnMut(&[Round]) -> bool,
) {
    let mut size = list(rounds).len().saturating_sub(kept);
    while size > 0 {
        size = size.div_ceil(2);
        let mut start = kept;
        while start < list(rounds).len() {
            let end = (start + size).min(list(rounds).len());
            let mut shorter = rounds.clone();
            list(&mut shorter).drain(start..end);
            if fails(&shorter) { *rounds = shorter } else { start = end }
        }
        if size == 1 {
            break;
        }
    }
}
