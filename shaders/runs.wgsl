// Each sequence's rows in the batch, and the states that it continues and writes.

struct Run {
    first: u32,
    end: u32,
    // ABSENT for a sequence that starts here.
    before: u32,
    after: u32,
}

@group(0) @binding(#) var<storage, read> runs: array<Run>;
