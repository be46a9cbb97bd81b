//! The fuzz target `engine`.

#![cfg_attr(fuzzing, no_main)]

softrnic_fuzz::entry!(engine);
