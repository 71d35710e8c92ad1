#![doc = include_str!(concat!(env!("OUT_DIR"), "/samples.md"))]
