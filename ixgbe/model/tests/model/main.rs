//! Other drivers show that the model accepts what is right. These tests show that it objects to what
//! is wrong, and that its faults and limits bite.

mod bench;
mod faults;
mod patience;
mod rules;
mod traffic;
