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
// A count below 0, or of 64 and more, shifts every bit out.
fn long_shift_left(a: Long, n: Long) -> Long {
  if n.y != 0u || n.x >= 64u { return Long(); }
  let by = n.x % 32u;
  return select(Long(a.x << by, (a.y << by) | (a.x >> 1u >> (31u - by))), Long(0u, a.x << by), n.x >= 32u);
}
fn long_shift_right(a: Long, n: Long) -> Long {
  let sign = u32(i32(a.y) >> 31u);
  if n.y != 0u || n.x >= 64u { return Long(sign, sign); }
  let by = n.x % 32u;
  let high = u32(i32(a.y) >> by);
  return select(Long((a.x >> by) | (a.y << 1u << (31u - by)), high), Long(high, sign), n.x >= 32u);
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
// The float nearest to m * 2^e, for m above 0. It is put together from bits, so no driver flushes a subnormal one.
fn nearest_float(m: u32, e: i32) -> f32 {
  let top = m << countLeadingZeros(m);
  let biased = e + 158 - i32(countLeadingZeros(m));
  if biased >= 255 || biased < -23 { return select(0.0, inf(), biased > 0); }
  let lost = u32(8 + max(1 - biased, 0));
  let kept = top >> 1u >> (lost - 1u);
  let rest = top << (32u - lost);
  let rounds_up = rest > 0x80000000u || (rest == 0x80000000u && (kept & 1u) == 1u);
  return bitcast<f32>((u32(max(biased - 1, 0)) << 23u) + kept + u32(rounds_up));
}
fn long_to_float(a: Long) -> f32 {
  let m = long_abs(a);
  var size = f32(m.x);
  if m.y != 0u {
    let zeros = countLeadingZeros(m.y);
    let top = (m.y << zeros) | (m.x >> 1u >> (31u - zeros)) | u32((m.x << zeros) != 0u);  // its last bit stands for the rest
    size = nearest_float(top, 32 - i32(zeros));
  }
  return select(size, -size, negative(a));
}
fn float_to_long(x: f32) -> Long {
  let high = floor(abs(x) / 4294967296.0);
  let m = Long(u32(abs(x) - high * 4294967296.0), u32(high));
  return select(m, long_neg(m), sign_bit(x));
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
fn standard_normal(words: Long) -> f32 {
  return root(-2.0 * logarithm(1.0 - unit_interval(words.x))) * sine_cosine(6.2831853072 * unit_interval(words.y)).x;
}
// It is above 0. All 32 bits go into it, since rare events hang on its smallest values.
fn standard_exponential(word: u32) -> f32 { return -log_one_plus(-min((f32(word) + 0.5) / 4294967296.0, 0.99999994)); }
fn standard_cauchy(word: u32) -> f32 {
  let turn = sine_cosine(3.1415926536 * (f32(word >> 9u) + 0.5) / 8388608.0);
  return turn.y / turn.x;
}
