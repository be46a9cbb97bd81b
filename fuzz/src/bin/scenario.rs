//! The fuzz target `scenario`.

#![cfg_attr(fuzzing, no_main)]

softrnic_fuzz::entry!(scenario);
