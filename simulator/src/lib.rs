//! A simulated network of QKD key managers.
