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
    let titles = ["INTERFACE", "STATE", "PATH MTU", "LINKS", "ADDRESSES"].map(String::from);
    let rows: Vec<_> = [titles].into_iter().chain(interfaces.iter().map(row)).collect();
    let line = |[name, state, mtu, links, addresses]: &[String; 5]| {
        format!("{name:<16} {state:<11} {mtu:<9} {links:<16} {addresses}")
    };
    terminal::print(rows.iter().map(line).collect::<Vec<_>>().join("\n"))
}

fn row(interface: &Interface) -> [String; 5] {
    [
        terminal::printable(&interface.name),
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
