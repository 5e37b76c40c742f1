// The inner loop in packed 8-bit dot products (DP4a): adds one sub-block's to the sums of each panel and token.
// The matvec supplies its operands from storage, and the matmul from workgroup memory.
//
// Some GPUs have only the unsigned instruction. For that one the inputs are 128 larger, and 128 times the sum of
// the weights is subtracted.

#if has_signed_bytes
fn dot_bytes(weights: vec4u, x: u32) -> vec4u {
    return bitcast<vec4u>(vec4i(
        dot4I8Packed(weights.x, x),
        dot4I8Packed(weights.y, x),
        dot4I8Packed(weights.z, x),
        dot4I8Packed(weights.w, x),
    ));
}
#else
fn dot_bytes(weights: vec4u, x: u32) -> vec4u {
    return vec4u(
        dot4U8Packed(weights.x, x),
        dot4U8Packed(weights.y, x),
        dot4U8Packed(weights.z, x),
        dot4U8Packed(weights.w, x),
    );
}
#end

fn accumulate(sub_block: u32) {
    #repeat group
    {
        #repeat token
        let input_terms$token = read_prepared(input$token, sub_block, 2);
        let input_sum$token = input_terms$token[select(2, $group, GROUPS == 2)];
        let step$token = bitcast<f32>(input_terms$token.w);
        #end
        #repeat panel
        {
            var excess = vec4u();
            #repeat token
            // Starting from the zero point's share saves subtracting it from every weight. Sums wrap around.
            var dots$token = vec4u(0 - BYTE_ZERO * input_sum$token);
            #end
            #repeat quad
            {
                const QUAD = $group * QUADS_PER_GROUP + $quad;
                let weights = weight_bytes(panel$panel, sub_block, QUAD);
                if !HAS_SIGNED_BYTES {
                    excess += dot_bytes(weights, 0x80808080);
                }
                #repeat token
                dots$token += dot_bytes(weights, read_prepared(input$token, sub_block, QUAD / 4)[QUAD % 4]);
                #end
            }
            #end
            let scales = weight_scales(panel$panel, sub_block, $group);
            #repeat token
            sums$panel_$token = fma(vec4f(bitcast<vec4i>(dots$token - excess)) * step$token, scales.scale, sums$panel_$token);
            if HAS_MIN {
                sums$panel_$token -= scales.minimum * (f32(bitcast<i32>(input_sum$token)) * step$token);
            }
            #end
        }
        #end
    }
    #end
}
