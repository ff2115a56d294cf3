// What every kernel may call. Integers of every width compute as `Long`, a pair of words, low one
// first, since few adapters have 64-bit integers. WGSL leaves NaN, infinity and many edge cases to
// the driver, so they are tested by their bits and produced explicitly.

fn from_bits(bits: u32) -> f32 { var b = bits; return bitcast<f32>(b); }  // `var`: no constant may be infinite
fn nan() -> f32 { return from_bits(0x7fc00000u); }
fn inf() -> f32 { return from_bits(0x7f800000u); }
fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }
fn is_nan(x: f32) -> bool { return magnitude(x) > 0x7f800000u; }
fn is_inf(x: f32) -> bool { return magnitude(x) == 0x7f800000u; }
fn is_finite(x: f32) -> bool { return magnitude(x) < 0x7f800000u; }
fn sign_bit(x: f32) -> bool { return bitcast<i32>(x) < 0; }
fn copy_sign(x: f32, y: f32) -> f32 { return bitcast<f32>(magnitude(x) | (bitcast<u32>(y) & 0x80000000u)); }
fn ordered(a: f32, b: f32) -> bool { return !(is_nan(a) || is_nan(b)); }
fn less(a: f32, b: f32) -> bool { return ordered(a, b) && a < b; }
fn at_most(a: f32, b: f32) -> bool { return ordered(a, b) && a <= b; }
fn equal(a: f32, b: f32) -> bool { return ordered(a, b) && a == b; }
fn larger(a: f32, b: f32) -> f32 { return select(nan(), max(a, b), ordered(a, b)); }
fn smaller(a: f32, b: f32) -> f32 { return select(nan(), min(a, b), ordered(a, b)); }

fn to_half(x: f32) -> u32 {
  let sign = (bitcast<u32>(x) >> 16u) & 0x8000u;
  let m = magnitude(x);
  if m >= 0x477ff000u { return sign | select(0x7c00u, 0x7e00u, is_nan(x)); }
  if m < 0x38800000u { return sign | u32(round(abs(x) * 16777216.0)); }
  return sign | ((m - 0x38000000u + 0xfffu + ((m >> 13u) & 1u)) >> 13u);
}
fn to_bfloat(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan(x));
}

fn long(x: i32) -> Long { return Long(u32(x), u32(x >> 31u)); }
fn negative(a: Long) -> bool { return i32(a.y) < 0; }
fn nonzero(a: Long) -> bool { return (a.x | a.y) != 0u; }
fn long_add(a: Long, b: Long) -> Long { let low = a.x + b.x; return Long(low, a.y + b.y + u32(low < a.x)); }
fn long_neg(a: Long) -> Long { return long_add(~a, Long(1u, 0u)); }
fn long_abs(a: Long) -> Long { return select(a, long_neg(a), negative(a)); }
fn long_equal(a: Long, b: Long) -> bool { return all(a == b); }
fn long_less(a: Long, b: Long) -> bool { return i32(a.y) < i32(b.y) || (a.y == b.y && a.x < b.x); }
fn long_at_most(a: Long, b: Long) -> bool { return !long_less(b, a); }
fn long_larger(a: Long, b: Long) -> Long { return select(a, b, long_less(a, b)); }
fn long_smaller(a: Long, b: Long) -> Long { return select(b, a, long_less(a, b)); }
fn long_mul(a: Long, b: Long) -> Long {
  let x = vec2(a.x & 0xffffu, a.x >> 16u);
  let y = vec2(b.x & 0xffffu, b.x >> 16u);
  let middle = x.y * y.x + ((x.x * y.x) >> 16u);
  let high = x.y * y.y + (middle >> 16u) + ((x.x * y.y + (middle & 0xffffu)) >> 16u);
  return Long(a.x * b.x, high + a.x * b.y + a.y * b.x);
}
fn long_power(a: Long, b: Long) -> Long {
  if negative(b) { return select(Long(), select(long(1), a, (b.x & 1u) == 1u), long_equal(long_abs(a), long(1))); }
  var result = long(1);
  var base = a;
  for (var n = b; nonzero(n); n = Long((n.x >> 1u) | (n.y << 31u), n.y >> 1u)) {
    if (n.x & 1u) == 1u { result = long_mul(result, base); }
    base = long_mul(base, base);
  }
  return result;
}
fn long_trunc_divide(a: Long, b: Long) -> Long {
  var n = long_abs(a);
  let d = long_abs(b);
  if (n.y | d.y) == 0u {
    n.x /= d.x;
  } else {
    var rest = Long();
    for (var step = 0; step < 64; step++) {
      rest = Long((rest.x << 1u) | (n.y >> 31u), (rest.y << 1u) | (rest.x >> 31u));
      n = Long(n.x << 1u, (n.y << 1u) | (n.x >> 31u));
      if rest.y > d.y || (rest.y == d.y && rest.x >= d.x) { rest = long_add(rest, long_neg(d)); n.x |= 1u; }
    }
  }
  return select(n, long_neg(n), negative(a) != negative(b));
}
fn long_floor_divide(a: Long, b: Long) -> Long {
  let q = long_trunc_divide(a, b);
  return long_add(q, long(-i32(negative(a) != negative(b) && !long_equal(long_mul(q, b), a))));
}
fn long_to_float(a: Long) -> f32 {
  let m = long_abs(a);
  return (f32(m.y) * 4294967296.0 + f32(m.x)) * select(1.0, -1.0, negative(a));
}
fn float_to_long(x: f32) -> Long {
  let high = floor(abs(x) / 4294967296.0);
  let m = Long(u32(abs(x) - high * 4294967296.0), u32(high));
  return select(m, long_neg(m), sign_bit(x));
}

fn root(x: f32) -> f32 { return select(select(sqrt(x), x, is_inf(x) || x == 0.0), nan(), is_nan(x) || x < 0.0); }

// A GPU's division and root may be off in the last bits, so that 66 / 33 is not 2. These two round as the CPU does. They
// mend the driver's mantissa by its remainder, which is small enough that 32 bits hold it exactly.
fn is_normal(x: f32) -> bool { return magnitude(x) - 0x800000u < 0x7f000000u; }
fn mantissa(x: f32) -> i32 { return (bitcast<i32>(x) & 0x7fffff) | 0x800000; }
fn quotient(a: f32, b: f32) -> f32 {
  let y = mantissa(b);
  let below = u32(mantissa(a) < y);
  let x = mantissa(a) << below;
  let e = (magnitude(a) >> 23u) + 126u - (magnitude(b) >> 23u) - below;
  let inverse = 1.0 / f32(y);
  var q = i32(f32(x) * 8388608.0 * inverse);
  q += i32(round(f32((x << 23u) - q * y) * inverse));
  let rest = 2 * ((x << 23u) - q * y);
  let bits = (e << 23u) + u32(q + i32(rest > y) - i32(rest < -y)) + (u32(sign_bit(a) != sign_bit(b)) << 31u);
  return select(a / b, bitcast<f32>(bits), is_normal(a) && is_normal(b) && e < 254u);
}
fn exact_root(a: f32) -> f32 {
  let e = (magnitude(a) >> 23u) + 125u;
  let x = mantissa(a) << (e & 1u);
  let rough = sqrt(f32(x) * 8388608.0);
  var q = i32(rough);
  q += i32(round(0.5 * f32((x << 23u) - q * q) / rough));
  let rest = (x << 23u) - q * q;
  let bits = ((e / 2u) << 23u) + u32(q + i32(rest > q) - i32(rest <= -q));
  return select(root(a), bitcast<f32>(bits), is_normal(a) && !sign_bit(a));
}

fn exponential(x: f32) -> f32 {
  if !is_finite(x) || abs(x) > 104.0 { return select(select(inf(), 0.0, sign_bit(x)), x, is_nan(x)); }
  // A driver's exp loses a bit for each doubling of x, so take the power of two out first.
  let n = round(x * 1.442695041);
  let r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x));
  let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6 + r * (1.0 / 24 + r * (1.0 / 120 + r * (1.0 / 720 + r / 5040))))));
  let first = i32(n) / 2;
  return series * bitcast<f32>((first + 127) << 23u) * bitcast<f32>((i32(n) - first + 127) << 23u);
}
fn atanh_twice(s: f32) -> f32 {
  let t = s * s;
  return 2.0 * s * (1.0 + t * (1.0 / 3 + t * (1.0 / 5 + t * (1.0 / 7 + t / 9))));
}
fn logarithm(x: f32) -> f32 {
  if magnitude(x) == 0u { return -inf(); }
  if !is_finite(x) || sign_bit(x) { return select(x, nan(), sign_bit(x)); }
  let tiny = magnitude(x) < 0x800000u;
  let bits = bitcast<i32>(select(x, f32(magnitude(x)), tiny));
  let e = (bits - 0x3f3504f3) >> 23u;  // leaves a mantissa between the roots of 1/2 and 2
  let m = bitcast<f32>(bits - (e << 23u));
  return fma(f32(e - 149 * i32(tiny)), 0.6931471806, atanh_twice((m - 1.0) / (m + 1.0)));
}
fn log_one_plus(x: f32) -> f32 { return select(logarithm(1.0 + x), atanh_twice(x / (2.0 + x)), less(abs(x), 0.25)); }
fn exp_minus_one(x: f32) -> f32 {
  let series = x * (1.0 + x * (0.5 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x / 5040))))));
  return select(exponential(x) - 1.0, series, less(abs(x), 0.35));
}
fn sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + exponential(-x)); }
fn hyperbolic_tangent(x: f32) -> f32 {
  let e = exp_minus_one(-2.0 * abs(x));
  return copy_sign(e / (e + 2.0), x);
}
fn power(x: f32, y: f32) -> f32 {
  if equal(y, 0.0) || equal(x, 1.0) || (equal(x, -1.0) && is_inf(y)) { return 1.0; }
  let whole = equal(floor(y), y);
  if !ordered(x, y) || (x < 0.0 && is_finite(x) && !whole) { return nan(); }
  var result = exponential(y * logarithm(abs(x)));
  if whole && abs(y) <= 64.0 {  // by squaring, which is exact for small integers
    result = 1.0;
    var base = select(abs(x), 1.0 / abs(x), y < 0.0);
    for (var n = u32(abs(y)); n != 0u; n >>= 1u) { result *= select(1.0, base, (n & 1u) == 1u); base *= base; }
  }
  return select(result, -result, sign_bit(x) && whole && is_finite(y) && floor(y / 2) != y / 2);
}
// 1 - erf(|x|): Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7.
fn erf_tail(x: f32) -> f32 {
  let t = 1.0 / (1.0 + 0.3275911 * abs(x));
  return t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))) * exponential(-x * x);
}
fn erf(x: f32) -> f32 {
  let s = x * x;
  let series = 1.1283791671 * x * (1.0 + s * (-1.0 / 3 + s * (0.1 + s * (-1.0 / 42 + s * (1.0 / 216 - s / 1320)))));
  return select(copy_sign(1.0 - erf_tail(x), x), series, less(abs(x), 0.5));
}
fn normal_cdf(x: f32) -> f32 { let tail = 0.5 * erf_tail(x * 0.7071067812); return select(1.0 - tail, tail, sign_bit(x)); }
fn gelu_gate(x: f32) -> f32 { return sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)); }

// The sine and cosine. WGSL's own are good to 2^-11, and only within one turn.
fn sine_cosine(x: f32) -> vec2<f32> {
  if !is_finite(x) { return vec2(nan()); }
  var r = abs(x);
  var quarter = 0u;
  if r > 0.785 {  // the fraction of a turn, from the 64 bits of 1 / (2 pi) that bear on it
    var digits = array(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u, 0u);
    let start = (magnitude(x) >> 23u) - 118u;
    let at = start / 32u;
    let window = (Long(digits[at + 1u], digits[at]) << vec2(start % 32u))
      | ((Long(digits[at + 2u], digits[at + 1u]) >> vec2(1u)) >> vec2(31u - start % 32u));
    let turn = long_mul(Long((magnitude(x) & 0x7fffffu) | 0x800000u, 0u), window);
    quarter = (turn.y + 0x20000000u) >> 30u;
    r = long_to_float(Long(turn.x, turn.y - (quarter << 30u))) * 3.4061215801e-19;
  }
  let t = r * r;
  let s = r * (1.0 + t * (-1.0 / 6 + t * (1.0 / 120 + t * (-1.0 / 5040 + t / 362880))));
  let c = 1.0 + t * (-0.5 + t * (1.0 / 24 + t * (-1.0 / 720 + t * (1.0 / 40320 - t / 3628800))));
  let turned = select(vec2(s, c), vec2(c, -s), (quarter & 1u) == 1u) * select(1.0, -1.0, quarter >= 2u);
  return vec2(select(turned.x, -turned.x, sign_bit(x)), turned.y);
}

// Philox-2x32 with ten rounds (Salmon and others, 2011). The seed gives its key and half its counter.
fn random_words(i: u32, seed: Long) -> Long {
  var state = Long(i, seed.y);
  for (var step = 0u; step < 10u; step++) {
    let product = long_mul(Long(0xd256d193u, 0u), Long(state.x, 0u));
    state = Long(product.y ^ (seed.x + step * 0x9e3779b9u) ^ state.y, product.x);
  }
  return state;
}
fn unit_interval(word: u32) -> f32 { return f32(word >> 8u) / 16777216.0; }
