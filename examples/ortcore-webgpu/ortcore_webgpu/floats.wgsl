// What every shader may call. WGSL promises little about NaN, so it is recognised by its bits.

fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffff) > 0x7f800000; }
fn float_add(a: f32, b: f32) -> f32 { return a + b; }
fn float_multiply(a: f32, b: f32) -> f32 { return a * b; }
fn float_equal(a: f32, b: f32) -> bool { return !is_nan(a) && !is_nan(b) && a == b; }
fn float_less(a: f32, b: f32) -> bool { return !is_nan(a) && !is_nan(b) && a < b; }
fn float_larger(a: f32, b: f32) -> f32 { return select(b, a, is_nan(a) || (!is_nan(b) && a > b)); }
fn float_smaller(a: f32, b: f32) -> f32 { return -float_larger(-a, -b); }
fn is_finite(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffff) < 0x7f800000; }
fn with_sign_of(x: f32, other: f32) -> f32 { return select(abs(x), -abs(x), bitcast<i32>(other) < 0); }
// A literal may not be NaN, so this makes one from any number.
fn not_a_number(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) | 0x7fc00000); }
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

// The built-in is only right to a fixed number of places, which is few digits near 1.
fn logarithm(x: f32) -> f32 {
    if (is_nan(x) || x < 0) { return not_a_number(x); }
    let t = (x - 1) / (x + 1);
    let s = t * t;
    let series = 2 * t * (1 + s * (1.0 / 3 + s * (1.0 / 5 + s * (1.0 / 7 + s / 9))));
    return select(log(x), series, x > 0.7 && x < 1.4);
}

// The built-in may be wrong in its fourth digit. This is Taylor's series, on |t| <= tan(pi / 8).
fn arctangent(x: f32) -> f32 {
    let small = select(abs(x), 1 / abs(x), abs(x) > 1);
    let t = select(small, (small - 1) / (small + 1), small > 0.41421356);
    let s = t * t;
    let tail = 1.0 / 9 + s * (-1.0 / 11 + s * (1.0 / 13 - s / 15));
    let series = t * (1 + s * (-1.0 / 3 + s * (1.0 / 5 + s * (-1.0 / 7 + s * tail))));
    let angle = series + select(0.0, 0.785398163, small > 0.41421356);
    return select(with_sign_of(select(angle, 1.570796327 - angle, abs(x) > 1), x), x, is_nan(x));
}

// C's fmod. The built-in rounds the quotient, but each of these subtractions is exact.
fn float_remainder(a: f32, b: f32) -> f32 {
    if (!is_finite(a) || is_nan(b) || b == 0) { return not_a_number(a); }
    var rest = abs(a);
    var part = abs(b);
    while (part <= rest * 0.5) { part *= 2; }
    while (rest >= abs(b)) {
        rest = select(rest, rest - part, rest >= part);
        part *= 0.5;
    }
    return with_sign_of(rest, a);
}

// The remainder that has the divisor's sign.
fn float_modulo(a: f32, b: f32) -> f32 {
    let rest = float_remainder(a, b);
    return select(with_sign_of(rest, b), rest + b, rest != 0 && (rest < 0) != (b < 0));
}
