//! The fuzz target `frame`.

#![cfg_attr(fuzzing, no_main)]

softrnic_fuzz::entry!(frame);
