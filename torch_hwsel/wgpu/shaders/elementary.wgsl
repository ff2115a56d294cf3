// Division, roots, exponentials, logarithms, powers and the sine. They build on prelude.wgsl.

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

fn exponential(x: f32) -> f32 { return scaled_exponential(x, 0); }
// exp(x) * 2^k, which is finite wherever that product is.
fn scaled_exponential(x: f32, k: i32) -> f32 {
  if !is_finite(x) || abs(x) > 104.0 { return select(select(inf(), 0.0, sign_bit(x)), x, is_nan(x)); }
  // A driver's exp loses a bit for each doubling of x, so take the power of two out first.
  let n = round(x * 1.442695041);
  // The `min` changes nothing, but keeps a compiler from adding the two parts of log(2) together.
  let r = fma(n, 2.12194440e-4, min(fma(n, -0.693359375, x), 1.0));
  let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6 + r * (1.0 / 24 + r * (1.0 / 120 + r * (1.0 / 720 + r / 5040))))));
  let first = i32(n) / 2;
  return series * bitcast<f32>((first + 127) << 23u) * bitcast<f32>((i32(n) + k - first + 127) << 23u);
}
fn atanh_twice(s: f32) -> f32 {
  let t = s * s;
  return 2.0 * s * (1.0 + t * (1.0 / 3 + t * (1.0 / 5 + t * (1.0 / 7 + t / 9))));
}
// For a finite x above 0: e and m, where x = 2^e * m and m lies between the roots of 1/2 and 2.
fn reduced(x: f32) -> vec2<f32> {
  let tiny = magnitude(x) < 0x800000u;
  let bits = bitcast<i32>(select(x, f32(magnitude(x)), tiny));
  let e = (bits - 0x3f3504f3) >> 23u;
  return vec2(f32(e - 149 * i32(tiny)), bitcast<f32>(bits - (e << 23u)));
}
fn log_near_one(m: f32) -> f32 { return atanh_twice((m - 1.0) / (m + 1.0)); }
// The logarithm to the base in which those of 2 and of e are as given.
fn logarithm_in(x: f32, of_two: f32, of_e: f32) -> f32 {
  if magnitude(x) == 0u { return -inf(); }
  if !is_finite(x) || sign_bit(x) { return select(x, nan(), sign_bit(x)); }
  let parts = reduced(x);
  return fma(parts.x, of_two, log_near_one(parts.y) * of_e);
}
fn logarithm(x: f32) -> f32 { return logarithm_in(x, 0.6931471806, 1.0); }
fn decimal_logarithm(x: f32) -> f32 {
  let rough = logarithm_in(x, 0.3010299957, 0.4342944819);
  let whole = round(rough);
  if !less(abs(rough - whole), 1e-5) { return rough; }
  return select(rough, whole, abs(bitcast<i32>(x) - bitcast<i32>(power(10.0, whole))) <= i32(abs(whole) > 1.0));
}
fn log_one_plus(x: f32) -> f32 { return select(logarithm(1.0 + x), atanh_twice(x / (2.0 + x)), less(abs(x), 0.25)); }
fn exp_minus_one(x: f32) -> f32 {
  let series = x * (1.0 + x * (0.5 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x / 5040))))));
  return select(exponential(x) - 1.0, series, less(abs(x), 0.35));
}
fn hyperbolic_sine(x: f32) -> f32 {
  return select(copy_sign(scaled_exponential(abs(x), -1), x), (exp_minus_one(x) - exp_minus_one(-x)) / 2.0, less(abs(x), 20.0));
}
fn sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + exponential(-x)); }
fn hyperbolic_tangent(x: f32) -> f32 {
  let e = exp_minus_one(-2.0 * abs(x));
  return copy_sign(e / (e + 2.0), x);
}

// A power needs more bits than a float has, or 10^-3 would not be 0.001. So these work in fixed point, in a `Long`.
fn upper_half(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) & 0xfffff000u); }
// a * b, to within 4. Floats hold each product of their halves exactly.
fn fixed_product(a: f32, b: f32) -> Long {
  let x = vec2(upper_half(a), a - upper_half(a));
  let y = vec2(upper_half(b), b - upper_half(b));
  return long_add(long_add(float_to_long(x.x * y.x), float_to_long(x.x * y.y)), long_add(float_to_long(x.y * y.x), float_to_long(x.y * y.y)));
}
// (2^f - 1) * 2^62, to about 28 bits, for f from -1/2 to 1/2. The first two terms of the series are exact.
fn fixed_growth(f: f32) -> Long {
  let high = upper_half(f);
  let tail = 0.05550410866 + f * (0.009618129108 + f * (0.001333355815 + f * (0.0001540353 + f * (1.525273e-05 + f * (1.32155e-06 + f * 1.0178e-07)))));
  let rest = f * (-1.904654e-09 + f * (-2.27789e-10 + f * tail)) + (f - high) * (f + high) * 0.240226507;
  let exact = long_add(fixed_product(f * 0x1p62f, 0.6931471806), fixed_product(high * high * 0x1p62f, 0.240226507));
  return long_add(exact, float_to_long(rest * 0x1p62f));
}
// 2 to the power of z / 2^32.
fn fixed_power_of_two(z: Long) -> f32 {
  let fraction = i32(z.x);
  let m = 0x40000000 + i32(fixed_growth(f32(fraction & ~0xff) * 0x1p-32f).y);
  return nearest_float(u32(m + i32(f32(m) * f32(fraction & 0xff) * 1.613859e-10)), i32(z.y) + i32(fraction < 0) - 30);
}
fn power_of_two(x: f32) -> f32 {
  if !less(abs(x), 160.0) { return exponential(x); }
  return fixed_power_of_two(float_to_long(x * 0x1p32f));
}
fn power(x: f32, y: f32) -> f32 {
  if equal(y, 0.0) || equal(x, 1.0) || (equal(x, -1.0) && is_inf(y)) { return 1.0; }
  let whole = equal(floor(y), y);
  if !ordered(x, y) || (x < 0.0 && is_finite(x) && !whole) { return nan(); }
  let size = y * logarithm(abs(x));
  var result = select(inf(), 0.0, sign_bit(size));
  if equal(x, -1.0) {
    result = 1.0;
  } else if less(abs(size), 110.0) {
    // One step of Newton's method gives the bits that the mantissa's logarithm lacks.
    let parts = reduced(abs(x));
    let rough = log_near_one(parts.y) * 1.4426950409;
    let gap = long_add(float_to_long((parts.y - 1.0) * 0x1p62f), long_neg(fixed_growth(rough)));
    let lacking = long_to_float(gap) * 3.1283462e-19 / parts.y;
    let scaled = y * 0x1p32f;
    result = fixed_power_of_two(long_add(long_add(fixed_product(scaled, parts.x), fixed_product(scaled, rough)), float_to_long(scaled * lacking)));
  }
  return copy_sign(result, select(1.0, -1.0, sign_bit(x) && whole && is_finite(y) && floor(y / 2) != y / 2));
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
