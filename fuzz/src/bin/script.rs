//! The fuzz target `script`.

#![cfg_attr(fuzzing, no_main)]

softrnic_fuzz::entry!(script);
