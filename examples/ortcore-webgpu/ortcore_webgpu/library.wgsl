// What every shader may call. WGSL promises little about NaN, so it is recognised by its bits.

fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffff) > 0x7f800000; }
fn add(a: f32, b: f32) -> f32 { return a + b; }
fn larger(a: f32, b: f32) -> f32 { return select(b, a, is_nan(a) || (!is_nan(b) && a > b)); }
fn smaller(a: f32, b: f32) -> f32 { return -larger(-a, -b); }
fn exponential(x: f32) -> f32 { return select(exp(x), x, is_nan(x)); }
fn sigmoid(x: f32) -> f32 { return 1 / (1 + exponential(-x)); }

// The built-in overflows far from zero, and loses its digits near it.
fn hyperbolic_tangent(x: f32) -> f32 {
    let s = x * x;
    let series = x * (1 + s * (-1.0 / 3 + s * (2.0 / 15 + s * (-17.0 / 315 + s * 62.0 / 2835))));
    return select(2 * sigmoid(2 * x) - 1, series, s < 0.0625);
}

// erfc(|x|), to 1.5e-7: formula 7.1.26 of Abramowitz and Stegun.
fn error_tail(x: f32) -> f32 {
    let t = 1 / (1 + 0.3275911 * abs(x));
    let high = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
    return t * (0.254829592 + t * (-0.284496736 + t * high)) * exponential(-x * x);
}

fn erf(x: f32) -> f32 {
    let s = x * x;
    let series = 1 + s * (-1.0 / 3 + s * (1.0 / 10 + s * (-1.0 / 42 + s * (1.0 / 216 - s / 1320))));
    return select(select(1.0, -1.0, x < 0) * (1 - error_tail(x)), 1.128379167 * x * series, s < 0.25);
}

fn gelu(x: f32) -> f32 {
    let tail = 0.5 * error_tail(x * 0.707106781);
    return x * select(1 - tail, tail, x < 0);
}

// The built-in is exp2(y * log2(x)), which knows nothing of signs or of C's special cases.
fn power(x: f32, y: f32) -> f32 {
    if (y == 2) { return x * x; }
    if (y == 0 || x == 1 || (x == -1 && abs(y) > 0x1p24)) { return 1; }
    if (is_nan(x) || is_nan(y)) { return x + y; }
    if (x < 0 && x >= -0x1.fffffep127 && y != floor(y)) { return sqrt(x); }
    let magnitude = select(exp2(y * log2(abs(x))), 1 / abs(x), x == 0 && y < 0);
    return select(magnitude, -magnitude, bitcast<i32>(x) < 0 && y - 2 * floor(y / 2) == 1);
}

// Rounds once: the bits that do not fit in the top 32 only decide a tie.
fn from_int64(low: u32, high: u32) -> f32 {
    let negative = i32(high) < 0;
    let lower = select(low, 0 - low, negative);
    let upper = select(high, ~high + u32(low == 0), negative);
    var magnitude = f32(lower);
    if (upper != 0) {
        let spare = countLeadingZeros(upper);
        let top = (upper << spare) | ((lower >> 1) >> (31 - spare)) | u32((lower << spare) != 0);
        magnitude = ldexp(f32(top), i32(32 - spare));
    }
    return select(magnitude, -magnitude, negative);
}
