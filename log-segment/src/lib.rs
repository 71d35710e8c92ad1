//! A durable, segmented write-ahead log in one directory.
