#![doc = include_str!(concat!(env!("OUT_DIR"), "/samples.md"))]

#[cfg(doctest)]
#[doc = include_str!("../docs/embedding.md")]
struct Embedding;
