// What the recurrent kernels know of each sequence: its rows in the batch, and the states that it reads and
// writes.

struct Sequence {
    first: u32,
    end: u32,
    // NONE for a new sequence, which starts from zeros.
    state_in: u32,
    state_out: u32,
}

// [sequences]
@group(0) @binding(#) var<storage, read> sequences: array<Sequence>;
