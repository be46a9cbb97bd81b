//! `softrnic pingpong` against itself.

use std::io::Write;
use std::net::TcpStream;

use crate::{assert_fails, server, softrnic};

#[test]
fn each_transport_echoes() {
    for transport in ["rc --size 5000 --fault loss=2%", "uc", "ud"] {
        let (server, address) = server(&format!("pingpong {transport} --iters 50"));
        let output =
            softrnic(&format!("pingpong {transport} {address} --iters 50 --verify")).succeed();
        assert!(
            output.contains("every byte came back") && server.succeed().contains("50 iters in")
        );
    }
}

#[test]
fn sizes_that_differ_are_named() {
    let (server, address) = server("pingpong rc --size 200");
    let client = softrnic(&format!("pingpong rc {address} --size 100"));
    assert_fails(server, 1, "the peer sent 100 bytes, not 200");
    drop(client);
}

#[test]
fn a_stock_client_without_a_gid_is_told_about_minus_g() {
    let (server, address) = server("pingpong rc");
    let line = format!("0000:000011:123456:{:032}\0", 0);
    TcpStream::connect(address).unwrap().write_all(line.as_bytes()).unwrap();
    assert_fails(server, 1, "-g 1");
}
