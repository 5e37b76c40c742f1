// What the matvec and the matmul share: which panel of weights each thread takes, and where its results go, after
// a bias, a residual add or a gated activation (SwiGLU, GeGLU).
//
// Up to three matrices of one type, such as Q, K and V, are stacked in `matrix`. A slot is the index of a panel in
// the order of the work. With a gate, even slots are the gate projection's panels and odd ones the up projection's.
//
// For MoE, a "token" is a route: one row of the batch paired with one of its experts. The experts' matrices are
// stacked, with `slots` panels each. Anything else has only expert 0.

// [all vectors' floats] Norm weights and biases. `params` gives their offsets.
@group(0) @binding(#) var<storage, read> vectors: array<vec4f>;
#repeat output
// [tokens, stride$output]
@group(0) @binding(#) var<storage, read_write> output$output: array<f32>;
#end

// The index of a slot's panel in `matrix`, or NONE if the slot is past the end or in another slice of the matrix.
fn find_panel(slot: u32, expert: u32) -> u32 {
    var panel = expert * params.slots + slot - params.panels_before;
    if params.is_gated != 0 {
        panel = slot / 2 + slot % 2 * params.first_panel1;
    }
    return select(NONE, panel, slot < params.slots && panel < params.panels);
}

// Where to read a panel. A thread without one reads the first, since it must still reach every barrier.
fn panel_start(panel: u32) -> u32 {
    return select(panel * params.panel_vec4s, 0, panel == NONE);
}

// Where the results of a panel go.
struct Destination {
    output: u32,
    // Of the panel's first row.
    column: u32,
    // How many of its four rows exist.
    rows: u32,
    bias: vec4f,
}

fn find_destination(slot: u32, panel: u32) -> Destination {
    let index = select(slot, slot / 2, params.is_gated != 0);
    var found = Destination();
    var bias = NONE;
    #repeat output
    if $output == 0 || index >= params.first_panel$output {
        let column = params.first_row + 4 * (index - params.first_panel$output);
        found = Destination($output, column, min(params.width$output - column, 4), vec4f());
        bias = params.bias$output;
    }
    #end
    if panel == NONE {
        return Destination();
    }
    if bias != NONE {
        found.bias = vectors[(bias + found.column) / 4];
    }
    return found;
}

// Stores the result of one of a panel's rows. An activation buffer's padding is never written, and so stays zero.
fn write_output(destination: Destination, token: u32, row: u32, result: f32) {
    if row >= destination.rows {
        return;
    }
    var value = result + destination.bias[row];
    let column = destination.column + row;
    if params.adds_residual != 0 {
        value = output0[token * params.stride0 + column] + params.factor * value;
    }
    #repeat output
    if destination.output == $output {
        output$output[token * params.stride$output + column] = value;
    }
    #end
}
