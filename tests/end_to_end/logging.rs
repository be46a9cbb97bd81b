//! The events that `--verbose` and `RUST_LOG` show.

use softrnic_testkit::{enter_namespace, has_programs};

use crate::shell;

fn log_of(script: &str) -> String {
    let finished = shell(script, tempfile::tempdir().unwrap().path()).finish();
    assert_eq!(finished.status, Some(0), "{finished:#?}");
    finished.stderr
}

#[test]
fn verbose_shows_state_changes_naks_timeouts_and_drops_and_rust_log_chooses_among_them() {
    let perf = "softrnic perf write --iters 200 --fault loss=5% --recovery standard --timeout 14";
    let all = log_of(&format!("RUST_LOG= {perf} --verbose"));
    for event in
        ["from=RTR to=RTS", "NAK sent", "NAK received", "ACK timeout", "reason=injected_loss"]
    {
        assert!(all.contains(event), "no {event:?} in {all}");
    }
    let perf = "softrnic perf write --iters 200 --fault loss=5%";
    let some = log_of(&format!("RUST_LOG=softrnic_qp=info {perf}"));
    assert!(some.contains("state change") && !some.contains("NAK"), "{some}");
    assert_eq!(log_of(&format!("RUST_LOG= {perf}")), "");
}

#[test]
fn a_program_under_run_shows_them_too() {
    if has_programs(&["ibv_devinfo"]) && enter_namespace() {
        for (run, is_shown) in [
            ("RUST_LOG= softrnic run --verbose", true),
            ("RUST_LOG=info softrnic run", true),
            ("RUST_LOG= softrnic run", false),
        ] {
            let log = log_of(&format!("{run} -- ibv_devinfo"));
            assert_eq!(
                log.matches("device opened address=127.0.0.1 link=auto").count(),
                usize::from(is_shown)
            );
        }
    }
}
