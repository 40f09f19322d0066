// 64-bit integers, as a low and a high word. Functions named int_ take them as signed, and those
// named uint_ as unsigned. Adding, negating and multiplying are the same for both.

fn widen(x: i32) -> vec2u { return bitcast<vec2u>(vec2i(x, x >> 31)); }
fn truth(test: bool) -> vec2u { return vec2u(u32(test), 0); }
fn is_zero(a: vec2u) -> bool { return (a.x | a.y) == 0; }
fn is_negative(a: vec2u) -> bool { return a.y >= 0x80000000; }

fn int_add(a: vec2u, b: vec2u) -> vec2u {
    let low = a.x + b.x;
    return vec2u(low, a.y + b.y + u32(low < a.x));
}

fn negated(a: vec2u, test: bool) -> vec2u { return select(a, int_add(~a, vec2u(1, 0)), test); }
fn int_abs(a: vec2u) -> vec2u { return negated(a, is_negative(a)); }

fn int_multiply(a: vec2u, b: vec2u) -> vec2u {
    let first = (a.x >> 16) * (b.x & 0xffff) + (((a.x & 0xffff) * (b.x & 0xffff)) >> 16);
    let second = (a.x & 0xffff) * (b.x >> 16) + (first & 0xffff);
    let carry = (a.x >> 16) * (b.x >> 16) + (first >> 16) + (second >> 16);
    return vec2u(a.x * b.x, carry + a.x * b.y + a.y * b.x);
}

fn uint_add(a: vec2u, b: vec2u) -> vec2u { return int_add(a, b); }
fn uint_multiply(a: vec2u, b: vec2u) -> vec2u { return int_multiply(a, b); }
fn uint_equal(a: vec2u, b: vec2u) -> bool { return all(a == b); }
fn int_equal(a: vec2u, b: vec2u) -> bool { return all(a == b); }

fn uint_less(a: vec2u, b: vec2u) -> bool { return a.y < b.y || (a.y == b.y && a.x < b.x); }
fn int_less(a: vec2u, b: vec2u) -> bool { return uint_less(a, b) != is_negative(a ^ b); }
fn uint_larger(a: vec2u, b: vec2u) -> vec2u { return select(a, b, uint_less(a, b)); }
fn uint_smaller(a: vec2u, b: vec2u) -> vec2u { return select(b, a, uint_less(a, b)); }
fn int_larger(a: vec2u, b: vec2u) -> vec2u { return select(a, b, int_less(a, b)); }
fn int_smaller(a: vec2u, b: vec2u) -> vec2u { return select(b, a, int_less(a, b)); }

// WGSL takes a shift modulo 32. A negative count is as large as any.
fn shift_left(a: vec2u, n: vec2u) -> vec2u {
    if (n.y != 0 || n.x >= 64) { return vec2u(); }
    if (n.x >= 32) { return vec2u(0, a.x << (n.x - 32)); }
    return vec2u(a.x << n.x, (a.y << n.x) | ((a.x >> 1) >> (31 - n.x)));
}

fn uint_shift_right(a: vec2u, n: vec2u) -> vec2u {
    return reverseBits(shift_left(reverseBits(a.yx), n)).yx;
}

fn int_shift_right(a: vec2u, n: vec2u) -> vec2u {
    return select(uint_shift_right(a, n), ~uint_shift_right(~a, n), is_negative(a));
}

// Returns the quotient, rounded towards zero, and then the remainder.
fn uint_divide(a: vec2u, b: vec2u) -> vec4u {
    if ((a.y | b.y) == 0) { return vec4u(a.x / b.x, 0, a.x % b.x, 0); }
    var quotient = a;
    var rest = vec2u();
    for (var bit = 0; bit < 64; bit++) {
        let overflows = is_negative(rest);
        rest = int_add(rest, rest) | truth(is_negative(quotient));
        let fits = overflows || !uint_less(rest, b);
        quotient = int_add(quotient, quotient) | truth(fits);
        rest = select(rest, int_add(rest, negated(b, true)), fits);
    }
    return vec4u(quotient, rest);
}

fn int_divide(a: vec2u, b: vec2u) -> vec4u {
    let both = uint_divide(int_abs(a), int_abs(b));
    return vec4u(negated(both.xy, is_negative(a ^ b)), negated(both.zw, is_negative(a)));
}

// The remainder that has the divisor's sign.
fn uint_modulo(a: vec2u, b: vec2u) -> vec2u { return uint_divide(a, b).zw; }
fn int_modulo(a: vec2u, b: vec2u) -> vec2u {
    let rest = int_divide(a, b).zw;
    return select(rest, int_add(rest, b), !is_zero(rest) && is_negative(rest ^ b));
}

fn uint_power(a: vec2u, b: vec2u) -> vec2u {
    var result = vec2u(1, 0);
    var square = a;
    for (var rest = b; !is_zero(rest); rest = uint_shift_right(rest, vec2u(1, 0))) {
        if ((rest.x & 1) == 1) { result = int_multiply(result, square); }
        square = int_multiply(square, square);
    }
    return result;
}

// A negative power truncates to 0, unless the base is 1 or -1.
fn int_power(a: vec2u, b: vec2u) -> vec2u {
    return select(uint_power(a, b), vec2u(), is_negative(b) && any(int_abs(a) != vec2u(1, 0)));
}

// Rounds once: the bits that do not fit in the top 32 only decide a tie.
fn uint_to_float(a: vec2u) -> f32 {
    if (a.y == 0) { return f32(a.x); }
    let spare = countLeadingZeros(a.y);
    let top = shift_left(a, vec2u(spare, 0));
    return ldexp(f32(top.y | u32(top.x != 0)), i32(32 - spare));
}

fn int_to_float(a: vec2u) -> f32 {
    return select(1.0, -1.0, is_negative(a)) * uint_to_float(int_abs(a));
}

fn float_to_int(x: f32) -> vec2u {
    let high = floor(abs(x) * 0x1p-32);
    return negated(vec2u(u32(abs(x) - high * 0x1p32), u32(high)), x < 0);
}

// Returns where an index leads on an axis of `size`, counting a negative one from the end, or -1.
fn position_of(index: vec2u, size: i32) -> i32 {
    let at = select(index, int_add(index, widen(size)), is_negative(index));
    return select(-1, i32(at.x), uint_less(at, widen(size)));
}
