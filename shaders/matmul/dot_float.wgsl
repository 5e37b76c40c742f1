// The matvec's inner loop in floats: adds one sub-block's dot products to the sums of each panel and token. Each
// weight is unpacked once, whatever the number of tokens.

fn accumulate(sub_block: u32) {
    #repeat group
    {
        #repeat token
        #if is_prepared
        let input_sum$token = bitcast<f32>(read_prepared(input$token, sub_block, 8)[select(2, $group, GROUPS == 2)]);
        #else
        var input_sum$token = 0.0;
        #end
        #repeat panel
        // Starting from the zero point's share saves subtracting it from every weight.
        var dots$panel_$token = vec4f(-VALUE_ZERO * input_sum$token);
        #end
        #end

        #repeat quad
        {
            const QUAD = $group * QUADS_PER_GROUP + $quad;
            #repeat token
            #if is_prepared
            let x$token = bitcast<vec4f>(read_prepared(input$token, sub_block, QUAD));
            #else
            let x$token = read_input(input$token, 8 * sub_block + QUAD);
            input_sum$token += sum4(x$token);
            #end
            #end
            #repeat panel
            let values$panel = read_values(panel$panel, sub_block, QUAD);
            #repeat token
            dots$panel_$token = multiply_add(dots$panel_$token, values$panel, x$token);
            #end
            #end
        }
        #end

        #repeat panel
        let scales$panel = read_scales(panel$panel, sub_block, $group);
        #repeat token
        if !IS_PREPARED && VALUE_ZERO != 0.0 {
            dots$panel_$token -= VALUE_ZERO * input_sum$token;
        }
        sums$panel_$token = fma(dots$panel_$token, scales$panel.scale, sums$panel_$token);
        if HAS_MIN {
            sums$panel_$token -= scales$panel.minimum * input_sum$token;
        }
        #end
        #end
    }
    #end
}
