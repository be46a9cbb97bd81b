//! `softrnic devices`: what can be opened.

use softrnic_link::survey::{self, Interface};

use crate::failure::Outcome;
use crate::terminal;

/// List the network interfaces, and the links that you can open on each
#[derive(clap::Args)]
#[command(after_help = "softrnic doctor says how to get the links that are missing.

Example:
  softrnic devices")]
pub struct Arguments {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let interfaces = survey::interfaces();
    if arguments.json {
        return terminal::print_json(&serde_json::json!({ "devices": interfaces }));
    }
    let titles = ["INTERFACE", "STATE", "PATH MTU", "LINKS", "ADDRESSES"];
    terminal::print(terminal::table("", titles, interfaces.iter().map(row)))
}

fn row(interface: &Interface) -> [String; 5] {
    [
        interface.name.clone(),
        interface.state.into(),
        list(&Vec::from_iter(interface.path_mtu)),
        list(&interface.links),
        list(&interface.addresses),
    ]
}

fn list(items: &[impl ToString]) -> String {
    if items.is_empty() {
        "-".into()
    } else {
        items.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
    }
}
