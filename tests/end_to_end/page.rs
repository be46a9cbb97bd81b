//! The page of `check --html`, in headless Chromium. `page.mjs` holds what is expected of it.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;
use std::time::Duration;

use softrnic_pcap::Writer;
use softrnic_testkit::{has_programs, skip};

use crate::shell;

fn in_browser(scratch: &Path, capture: &str, test: &str) {
    if !Path::new(env!("CARGO_MANIFEST_DIR")).join("node_modules/playwright-core").exists() {
        return skip("`npm ci` has not been run");
    }
    if has_programs(&["node", "chromium"]) {
        let check = format!("{capture}; softrnic check \"$f\" --html $T/page.html || test $? = 1");
        shell(&format!("{check}; node tests/end_to_end/page.mjs {test} $T/page.html \"$(command -v chromium)\""), scratch).succeed();
    }
}

#[test]
fn go_back_n_is_drawn() {
    in_browser(
        tempfile::tempdir().unwrap().path(),
        "f=tests/captures/rxe/loss-write.pcap",
        "goBackN",
    );
}

#[test]
fn a_file_s_name_stays_text_and_an_error_leads_to_its_packet() {
    let capture = r#"f=$T/'"><img src=x onerror=alert(1)><script>&amp;'
        cat tests/captures/rxe/{ud-send,cm-rping}.pcap >"$f"
        softrnic craft SEND_LAST src=192.0.2.11 dst=192.0.2.10 dest_qp=0x14 text='</script>' --icrc bad --pcap "$f" --append"#;
    in_browser(tempfile::tempdir().unwrap().path(), capture, "hostileName");
}

#[test]
fn a_million_packets() {
    let scratch = tempfile::tempdir().unwrap();
    let mut writer =
        Writer::new(BufWriter::new(File::create(scratch.path().join("big")).unwrap())).unwrap();
    softrnic_testkit::traffic::lossy_writes(1_000_000, 0, |index, frame| {
        writer.write(Duration::from_nanos(400 * index), frame).unwrap();
    });
    writer.flush().unwrap();
    in_browser(scratch.path(), "f=$T/big", "million");
}
