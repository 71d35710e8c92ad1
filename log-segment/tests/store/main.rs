//! What the store promises, one behaviour a test.

mod appending;
mod case;
mod checkpoints;
mod cleaning;
mod compression;
mod copies;
mod damage;
mod event_loop;
mod faults;
mod fixture;
mod frozen;
mod full_disk;
mod healing;
mod hooked;
mod journal;
mod kafka;
mod os_disk;
mod ownership;
mod packs;
mod reading;
mod retries;
mod reuse;
mod threads;
