//! Decides where each frame goes: frame and time in, verdict out.
