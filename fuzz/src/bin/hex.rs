//! The fuzz target `hex`.

#![cfg_attr(fuzzing, no_main)]

softrnic_fuzz::entry!(hex);
