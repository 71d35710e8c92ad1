//! A deterministic simulator for tidelog groups.
