//! Parses floats.

/// The same as `str::parse`, whose table of powers would add 12 kB to a page's download. serde_json has an exact parser
/// too, which is in the module anyway, so the text is put in JSON's stricter syntax.
pub fn parse_float(text: &str) -> Option<f64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let magnitude = match &unsigned.to_ascii_lowercase()[..] {
        "inf" | "infinity" => f64::INFINITY,
        "nan" => f64::NAN,
        number => {
            let (mantissa, exponent) = number.split_once('e').unwrap_or((number, "0"));
            let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
            let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
            if !is_digits(&[whole, fraction].concat())
                || !is_digits(exponent.strip_prefix(['+', '-']).unwrap_or(exponent))
            {
                return None;
            }
            let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty()).unwrap_or("0");
            // The syntax is right, so it can only be out of range.
            let parsed = format!("{whole}.{fraction}0e{exponent}").parse::<serde_json::Number>();
            parsed.ok().and_then(|number| number.as_f64()).unwrap_or(f64::INFINITY)
        }
    };
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

#[cfg(test)]
mod tests {
    #[test]
    fn floats_parse_as_in_the_standard_library() {
        let wholes = [
            "",
            "0",
            "007",
            "9007199254740993",
            "17976931348623158079",
            "inf",
            "Infinity",
            "NaN",
            "1_0",
            " 1",
        ];
        let fractions = ["", ".", ".1", ".000000000000000000000001", ".2250738585072011", ".5.", ".-1"];
        let exponents =
            ["", "e", "E+07", "e289", "e-308", "e-330", "e99999999999", "e-99999999999", "e--1", "e1.5"];
        for sign in ["", "-", "+", "--"] {
            for mantissa in
                wholes.iter().flat_map(|whole| fractions.map(|fraction| [*whole, fraction].concat()))
            {
                for text in exponents.map(|exponent| [sign, &mantissa, exponent].concat()) {
                    let found = super::parse_float(&text).map(f64::to_bits);
                    assert_eq!(found, text.parse().ok().map(f64::to_bits), "{text}");
                }
            }
        }
    }
}
