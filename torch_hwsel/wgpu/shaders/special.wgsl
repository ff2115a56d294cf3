// Inverse trigonometry, exact remainders, the error and gamma functions, a filter, a little float64, and complex numbers.
// They build on elementary.wgsl.

fn angle_of(y: f32, x: f32) -> f32 {
  if !ordered(x, y) { return nan(); }
  var t = select(quotient(min(abs(x), abs(y)), max(abs(x), abs(y))), 0.0, magnitude(y) == 0u);
  if is_inf(x) || is_inf(y) { t = f32(is_inf(x) && is_inf(y)); }
  let far = t > 0.41421356;
  t = select(t, (t - 1.0) / (t + 1.0), far);
  let s = t * t;
  var r = t * (1.0 + s * (-1.0 / 3 + s * (0.2 + s * (-1.0 / 7 + s * (1.0 / 9 + s * (-1.0 / 11 + s * (1.0 / 13 - s / 15)))))));
  r += select(0.0, 0.7853981634, far);
  r = select(r, 1.5707963268 - r, magnitude(y) > magnitude(x));
  return copy_sign(select(r, 3.1415926536 - r, sign_bit(x)), y);
}
fn other_side(x: f32) -> f32 { return root((1.0 - x) * (1.0 + x)); }
fn hypotenuse(a: f32, b: f32) -> f32 {
  if is_inf(a) || is_inf(b) { return inf(); }
  // Scaling by a power of two is exact, and keeps the squares in range.
  let e = clamp(max(magnitude(a), magnitude(b)) & 0x7f800000u, 0x00800000u, 0x7e800000u);
  let sides = vec2(a, b) * bitcast<f32>(0x7f000000u - e);
  return exact_root(sides.x * sides.x + sides.y * sides.y) * bitcast<f32>(e);
}
fn area_sine(x: f32) -> f32 {
  let m = abs(x);
  return copy_sign(select(logarithm(m) + 0.6931471806, log_one_plus(m + m * m / (1.0 + root(1.0 + m * m))), less(m, 1e4)), x);
}
fn area_cosine(x: f32) -> f32 {
  if !at_most(1.0, x) { return nan(); }
  return select(logarithm(x) + 0.6931471806, log_one_plus(x - 1.0 + root((x - 1.0) * (x + 1.0))), x < 1e4);
}
// An integer in the same order as the floats. The zeros are equal, and NaN is last.
fn sorting_key(x: f32) -> i32 { return select(select(1, -1, sign_bit(x)) * i32(magnitude(x)), 0x7fffffff, is_nan(x)); }

// Long division of the mantissas, since a - b * trunc(a / b) is wrong wherever the quotient rounds.
fn trunc_remainder(a: f32, b: f32) -> f32 {
  if !is_finite(a) || is_nan(b) || magnitude(b) == 0u { return nan(); }
  if magnitude(a) < magnitude(b) { return a; }
  let m = vec2(magnitude(a), magnitude(b));
  let e = max(m >> vec2(23u), vec2(1u));
  let whole = m - ((e - 1u) << vec2(23u));
  var rest = whole.x % whole.y;
  for (var left = e.x - e.y; left > 0u; left -= min(left, 8u)) { rest = (rest << min(left, 8u)) % whole.y; }
  return copy_sign(f32(rest) / 8388608.0 * bitcast<f32>(e.y << 23u), a);
}
fn falls_short(rest: f32, b: f32) -> bool { return !is_nan(rest) && magnitude(rest) != 0u && sign_bit(rest) != sign_bit(b); }
fn floor_remainder(a: f32, b: f32) -> f32 { let rest = trunc_remainder(a, b); return select(rest, rest + b, falls_short(rest, b)); }
fn floor_quotient(a: f32, b: f32) -> f32 {
  if magnitude(b) == 0u { return a / b; }
  let rest = trunc_remainder(a, b);
  let q = round(quotient(a - rest, b)) - f32(falls_short(rest, b));
  return select(q, copy_sign(0.0, a / b), magnitude(q) == 0u);
}
fn log_add_exp(a: f32, b: f32) -> f32 {
  if is_inf(a) && equal(a, b) { return a; }
  return larger(a, b) + log_one_plus(exponential(-abs(a - b)));
}

// exp(x^2) erfc(x), for x >= 0: by erf's series below 1, and above it by Laplace's continued fraction.
fn scaled_tail(x: f32) -> f32 {
  if less(x, 1.0) {
    var series = 1.0;
    for (var n = 12.0; n > 0.0; n -= 1.0) { series = 1.0 + series * x * x / (n + 0.5); }
    return exponential(x * x) - 1.1283791671 * x * series;
  }
  var fraction = x;
  for (var n = 24.0; n > 0.0; n -= 0.5) { fraction = x + n / fraction; }
  return 0.5641895835 / fraction;
}
fn erfc(x: f32) -> f32 { let tail = scaled_tail(abs(x)) * exponential(-x * x); return select(tail, 2.0 - tail, sign_bit(x)); }
fn erfcx(x: f32) -> f32 { let tail = scaled_tail(abs(x)); return select(tail, 2.0 * exponential(x * x) - tail, sign_bit(x)); }
fn log_normal_cdf(x: f32) -> f32 {
  let t = abs(x) * 0.7071067812;
  let half = 0.5 * scaled_tail(t);
  return select(log_one_plus(-half * exponential(-t * t)), logarithm(half) - t * t, sign_bit(x));
}
// The x with erf(x) = y, given q = 1 - |y| as well. Newton's method on log(erfc), which is concave.
fn inverse_erf(y: f32, q: f32) -> f32 {
  if !less(0.0, q) { return select(nan(), copy_sign(inf(), y), equal(q, 0.0)); }
  let s = y * y;
  if s < 0.04 { return 0.8862269255 * y * (1.0 + s * (0.2617993878 + s * (0.1439317308 + s * (0.0976636195 + s * 0.0732990794)))); }
  let wanted = logarithm(q);
  var x = sqrt(-wanted);
  for (var turn = 0; turn < 5; turn++) { let tail = scaled_tail(x); x += (logarithm(tail) - x * x - wanted) * tail * 0.8862269255; }
  return copy_sign(x, y);
}

// Both climb past 6 by the recurrence, use Stirling's series there, and reflect a negative x.
fn log_gamma(x: f32) -> f32 {
  if !is_finite(x) { return abs(x); }
  if abs(x) < 1e-9 { return -logarithm(abs(x)); }
  if x < 0.0 && floor(x) == x { return inf(); }
  if x == 1.0 || x == 2.0 { return 0.0; }
  var z = select(x, 1.0 - x, x < 0.0);
  var climbed = 1.0;
  for (; z < 6.0; z += 1.0) { climbed *= z; }
  let s = 1.0 / (z * z);
  let value = (z - 0.5) * logarithm(z) - z + 0.9189385332 + (1.0 / 12 - s * (1.0 / 360 - s / 1260)) / z - logarithm(climbed);
  return select(value, logarithm(3.1415926536 / abs(sine_cosine(3.1415926536 * (x - round(x))).x)) - value, x < 0.0);
}
fn digamma(x: f32) -> f32 {
  if magnitude(x) == 0u { return -copy_sign(inf(), x); }
  if is_nan(x) || (x < 0.0 && floor(x) == x) { return nan(); }
  var z = select(x, 1.0 - x, x < 0.0);
  var climbed = 0.0;
  for (; z < 6.0; z += 1.0) { climbed += 1.0 / z; }
  let s = 1.0 / (z * z);
  let value = logarithm(z) - 0.5 / z - s * (1.0 / 12 - s * (1.0 / 120 - s / 252)) - climbed;
  let turn = sine_cosine(3.1415926536 * (x - round(x)));
  return select(value, value - 3.1415926536 * turn.y / turn.x, x < 0.0);
}

// Keys's cubic convolution kernel (1981), at a distance d.
fn cubic(d: f32, k: f32) -> f32 {
  return select(select(0.0, k * (((d - 5.0) * d + 8.0) * d - 4.0), d < 2.0), ((k + 2.0) * d - k - 3.0) * d * d + 1.0, d < 1.0);
}

// float64, as its bits. The gradient scaler needs these three.
fn to_double(x: f32) -> Long {
  let sign = bitcast<u32>(x) & 0x80000000u;
  if magnitude(x) == 0u { return Long(0u, sign); }
  let tiny = magnitude(x) < 0x800000u;
  let m = select(magnitude(x), bitcast<u32>(f32(magnitude(x))), tiny);
  let bias = select(select(896u, 747u, tiny), 1792u, !is_finite(x));
  return Long(m << 29u, sign | ((m >> 3u) + (bias << 20u)));
}
fn from_double(a: Long) -> f32 {
  let e = i32((a.y >> 20u) & 0x7ffu) - 896;
  let top = 0x80000000u | (a.y << 11u) | (a.x >> 21u) | u32((a.x << 11u) != 0u);  // its last bit stands for the rest
  let size = select(nearest_float(top, e - 158), nan(), e == 1151 && top != 0x80000000u);
  return bitcast<f32>(bitcast<u32>(size) | (a.y & 0x80000000u));
}
fn twice(a: Long) -> Long { return long_add(a, a); }
fn double_reciprocal(a: Long) -> Long {
  let sign = a.y & 0x80000000u;
  var e = i32((a.y >> 20u) & 0x7ffu);
  var m = Long(a.x, a.y & 0xfffffu);
  if e == 2047 { return select(Long(0u, sign), a, nonzero(m)); }
  if e == 0 { for (m = twice(m); e > -3 && m.y < 0x100000u; e--) { m = twice(m); } }
  m.y |= 0x100000u;
  e = 2045 - e;  // the result's, whose mantissa 2 / m is above 1 and at most 2
  if e >= 2047 { return Long(0u, sign | 0x7ff00000u); }
  var rest = Long(0u, 0x100000u);
  var q = Long();
  for (var step = 0; step < 54 - max(1 - e, 0); step++) {
    rest = twice(rest);
    q = twice(q);
    if long_at_most(m, rest) { rest = long_add(rest, long_neg(m)); q.x |= 1u; }
  }
  q = long_add(q, long(1));  // rounds, and no quotient is a tie
  return Long((q.x >> 1u) | (q.y << 31u), sign | ((q.y >> 1u) + (u32(max(e - 1, 0)) << 20u)));
}

fn complex_mul(a: vec2<f32>, b: vec2<f32>) -> vec2<f32> { return vec2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }
// A factor of 1 leaves an infinite part as it is.
fn complex_scale(a: vec2<f32>, by: vec2<f32>) -> vec2<f32> { return select(complex_mul(a, by), a, all(by == vec2(1.0, 0.0))); }
// Smith's algorithm (1962), which squares nothing.
fn complex_div(a: vec2<f32>, b: vec2<f32>) -> vec2<f32> {
  if equal(b.x, 0.0) && equal(b.y, 0.0) { return a / abs(b); }
  let turn = select(vec2(1.0, -quotient(b.y, b.x)), vec2(quotient(b.x, b.y), -1.0), abs(b.x) < abs(b.y));
  let above = complex_mul(a, turn);
  let below = complex_mul(b, turn).x;
  return vec2(quotient(above.x, below), quotient(above.y, below));
}
