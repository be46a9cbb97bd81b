//! The structures and constants of libibverbs and librdmacm, under their C names.
//!
//! Building needs no headers, so a test compiles [`assertions`] against them instead.

#![allow(missing_docs, non_camel_case_types, reason = "the C headers name and document these")]
#![expect(unsafe_code, reason = "C structures start as zeros")]

/// `whole` must be as long as in C. `start` is only ever reached through the library's pointer.
macro_rules! structures {
    ($($extent:ident $kind:ident $name:ident $(= $c_type:literal)? { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub $kind $name { $(pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: it holds only numbers, pointers and optional functions.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        pub(super) fn layouts() -> Vec<String> {
            let mut claims = Vec::new();
            $(
                let c_type = [$($c_type,)? concat!(stringify!($kind), " ", stringify!($name))][0];
                let relation = if stringify!($extent) == "whole" { "==" } else { ">=" };
                claims.push(format!("sizeof({c_type}) {relation} {}", size_of::<$name>()));
                $(if !stringify!($field).starts_with('_') {
                    let field = stringify!($field);
                    claims.push(format!("offsetof({c_type}, {field}) == {}", std::mem::offset_of!($name, $field)));
                    claims.push(format!("sizeof((({c_type} *)0)->{field}) {relation} {}", size_of::<$type>()));
                })*
            )*
            claims
        }
    };
}

macro_rules! constants {
    ($($name:ident = $value:expr,)*) => {
        $(pub const $name: u32 = $value;)*

        pub(super) fn values() -> Vec<String> {
            vec![$(format!("{} == {}", stringify!($name), $name),)*]
        }
    };
}

mod cm;
pub mod convert;
mod provider;
mod verbs;

pub use self::cm::*;
pub use self::provider::*;
pub use self::verbs::*;

/// A C file that compiles only if everything here is as the headers have it.
pub fn assertions() -> String {
    let statuses = softrnic_qp::Status::ALL
        .iter()
        .map(|status| format!("IBV_WC_{} == {}", status.name(), status.code()));
    let claims = [
        verbs::layouts(),
        verbs::values(),
        cm::layouts(),
        cm::values(),
        provider::layouts(),
        provider::values(),
        statuses.collect(),
    ];
    let claims =
        claims.iter().flatten().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n"));
    let preamble = "#include <stddef.h>\n#include <rdma/rdma_cma.h>\n#define MEMBER(outer, path) __typeof__(((struct outer *)0)->path)\n";
    [preamble.to_owned()].into_iter().chain(claims).collect()
}
