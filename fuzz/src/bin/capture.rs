//! The fuzz target `capture`.

#![cfg_attr(fuzzing, no_main)]

softrnic_fuzz::entry!(capture);
