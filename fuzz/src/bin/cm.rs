//! The fuzz target `cm`.

#![cfg_attr(fuzzing, no_main)]

softrnic_fuzz::entry!(cm);
