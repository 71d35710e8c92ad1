//! Runnable tidelog examples.
