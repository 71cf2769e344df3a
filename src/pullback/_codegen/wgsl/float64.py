"""float64 for adapters that lack it, computed on its bits and correctly rounded.

A finite number is `digits * 2 ** power`, with the leading digit at bit 52. Where digits are
dropped, the last that is kept is set if any of them was, which is all that rounding needs to know.
"""

import re
from string import Template

from pullback._codegen.wgsl.library import NATIVE, functions

_BITS = {
    "SIGN": 1 << 63,
    "INFINITY": 0x7FF << 52,
    "NAN": 0xFFF << 51,
    "ONE": 0x3FF << 52,
    "FRACTION": (1 << 52) - 1,
}
_PARTS = """
fn leading_zeros(m: u64) -> i32 {
  let high = u32(m >> 32u);
  return i32(select(countLeadingZeros(high), 32u + countLeadingZeros(u32(m)), high == 0u));
}
fn is_zero(x: u64) -> bool { return size_f64(x) == 0lu; }
fn spare_bits(x: u64) -> i32 { return max(leading_zeros(size_f64(x)) - 11, 0); }
fn digits(x: u64) -> u64 {
  return ((x & $FRACTION) << u32(spare_bits(x))) | (u64(!is_zero(x)) << 52u);
}
fn power(x: u64) -> i32 {
  return select(max(i32(size_f64(x) >> 52u), 1) - 1075 - spare_bits(x), -8192, is_zero(x));
}
fn dropped(m: u64, count: i32) -> u64 {
  let n = u32(min(count, 63));
  return (m >> n) | u64(((m >> n) << n) != m);
}
fn dropped_wide(m: vec2<u64>, count: i32) -> vec2<u64> {
  if (count >= 64) { return vec2(dropped(m.y, count - 64) | u64(m.x != 0lu), 0lu); }
  return vec2(dropped(m.x, count) | ((m.y << 1u) << u32(63 - count)), m.y >> u32(count));
}
fn product_wide(x: u64, y: u64) -> vec2<u64> {
  let a = x >> 32u; let b = u64(u32(x)); let c = y >> 32u; let d = u64(u32(y));
  let middle = a * d + ((b * d) >> 32u);
  return vec2(x * y, a * c + (middle >> 32u) + ((b * c + u64(u32(middle))) >> 32u));
}
fn negated_wide(m: vec2<u64>, wanted: bool) -> vec2<u64> {
  return select(m, vec2(0lu - m.x, ~m.y + u64(m.x == 0lu)), wanted);
}
fn nearest(m: u64, e: i32, fraction: i32, bias: i32) -> u64 {
  let zeros = leading_zeros(m);
  let field = min(e + 63 - zeros + bias, 2 * bias + 1);
  let n = dropped(m << u32(zeros & 63), 61 - fraction + max(1 - field, 0));
  let size = (u64(max(field - 1, 0)) << u32(fraction)) + ((n + 1lu + ((n >> 2u) & 1lu)) >> 2u);
  return select(min(size, u64(2 * bias + 1) << u32(fraction)), 0lu, m == 0lu);
}
fn made(signed: u64, m: u64, e: i32) -> u64 { return (signed & $SIGN) | nearest(m, e, 52, 1023); }
fn endless_sum(x: u64, y: u64) -> u64 {
  let bad = !number_f64(x) | !number_f64(y) | ((x ^ y) == $SIGN);
  return select(select(x, y, finite_f64(x)), $NAN, bad);
}
fn endless_product(x: u64, y: u64) -> u64 {
  let bad = !number_f64(x) | !number_f64(y) | is_zero(x) | is_zero(y);
  return select(copysign_f64($INFINITY, x ^ y), $NAN, bad);
}
fn with_sign(m: u64, x: u64) -> i64 { return bitcast<i64>(select(m, 0lu - m, x >= $SIGN)); }
fn rank(x: u64) -> i64 { return with_sign(size_f64(x), x); }
"""
_OPERATIONS = """
fn add_f64(x: u64, y: u64) -> u64 {
  let swap = size_f64(x) < size_f64(y);
  let a = select(x, y, swap); let b = select(y, x, swap);
  let large = digits(a) << 9u; let small = dropped(digits(b) << 9u, power(a) - power(b));
  let m = select(large + small, large - small, (a ^ b) >= $SIGN);
  let sum = made(select(a, a & b, m == 0lu), m, power(a) - 9);
  return select(endless_sum(a, b), sum, finite_f64(a));
}
fn sub_f64(x: u64, y: u64) -> u64 { return add_f64(x, neg_f64(y)); }
fn mul_f64(x: u64, y: u64) -> u64 {
  let m = product_wide(digits(x) << 11u, digits(y) << 11u);
  let product = made(x ^ y, m.y | u64(m.x != 0lu), power(x) + power(y) + 42);
  return select(endless_product(x, y), product, finite_f64(x) & finite_f64(y));
}
fn fused_f64(x: u64, y: u64, z: u64) -> u64 {
  let first = power(x) + power(y) - 20; let second = power(z) - 73; let e = max(first, second);
  let a = dropped_wide(product_wide(digits(x) << 10u, digits(y) << 10u), e - first);
  let b = negated_wide(dropped_wide(vec2(0lu, digits(z) << 9u), e - second), (x ^ y ^ z) >= $SIGN);
  let sum = vec2(a.x + b.x, a.y + b.y + u64(a.x + b.x < a.x));
  let m = negated_wide(sum, sum.y >= $SIGN); let extra = 64 - leading_zeros(m.y);
  let signed = select(x ^ y ^ sum.y, (x ^ y) & z, (m.x | m.y) == 0lu);
  let usual = select(z, made(signed, dropped_wide(m, extra).x, e + extra), finite_f64(z));
  return select(endless_sum(endless_product(x, y), z), usual, finite_f64(x) & finite_f64(y));
}
fn fmuladd_f64(x: u64, y: u64, z: u64) -> u64 { return fused_f64(x, y, z); }
fn div_f64(x: u64, y: u64) -> u64 {
  let unit = max(digits(y), 1lu);
  var rest = digits(x); var m = u64(rest >= unit);
  rest -= m * unit;
  for (var i = 0; i < 5; i++) {
    let next = (rest << 11u) / unit;
    m = (m << 11u) | next; rest = (rest << 11u) - next * unit;
  }
  m = select(0lu, m | u64(rest != 0lu), finite_f64(y));
  let usual = made(x ^ y, m, power(x) - power(y) - 55);
  let inverse = select($NAN, copysign_f64($INFINITY, y), finite_f64(y));
  return select(endless_product(x, inverse), usual, finite_f64(x) & number_f64(y) & !is_zero(y));
}
fn sqrt_f64(x: u64) -> u64 {
  var pairs = digits(x) << u32(10 + (power(x) & 1)); var rest = 0lu; var m = 0lu;
  for (var i = 0; i < 55; i++) {
    rest = (rest << 2u) | (pairs >> 62u); pairs <<= 2u;
    let bit = u64(rest > (m << 2u));
    rest -= bit * ((m << 2u) | 1lu); m = (m << 1u) | bit;
  }
  let root = made(x, m | u64(rest != 0lu), (power(x) >> 1u) - 28);
  return select(select(x, root, finite_f64(x)), $NAN, x > $SIGN);
}
fn rem_f64(x: u64, y: u64) -> u64 {
  if (!finite_f64(x) | !number_f64(y) | is_zero(y)) { return $NAN; }
  if (size_f64(x) < size_f64(y)) { return x; }
  var rest = digits(x) % digits(y);
  for (var gap = power(x) - power(y); gap > 0; gap -= 11) {
    rest = (rest << u32(min(gap, 11))) % digits(y);
  }
  return made(x, rest, power(y));
}
fn lt_f64(x: u64, y: u64) -> bool { return (rank(x) < rank(y)) & number_f64(x) & number_f64(y); }
fn le_f64(x: u64, y: u64) -> bool { return (rank(x) <= rank(y)) & number_f64(x) & number_f64(y); }
fn eq_f64(x: u64, y: u64) -> bool { return (rank(x) == rank(y)) & number_f64(x); }
fn trunc_f64(x: u64) -> u64 {
  let e = i32(size_f64(x) >> 52u) - 1023;
  return x & select(~($FRACTION >> u32(clamp(e, 0, 52))), $SIGN, e < 0);
}
fn ceil_f64(x: u64) -> u64 {
  let whole = trunc_f64(x);
  return select(whole, add_f64(whole, $ONE), lt_f64(whole, x));
}
fn floor_f64(x: u64) -> u64 { return neg_f64(ceil_f64(neg_f64(x))); }
fn f64_of_u64(n: u64) -> u64 { return made(0lu, n, 0); }
fn f64_of_i64(n: i64) -> u64 {
  return made(bitcast<u64>(n), bitcast<u64>(with_sign(bitcast<u64>(n), bitcast<u64>(n))), 0);
}
fn f64_of_u32(n: u32) -> u64 { return f64_of_u64(u64(n)); }
fn f64_of_i32(n: i32) -> u64 { return f64_of_i64(i64(n)); }
fn f64_of_f32(x: f32) -> u64 {
  let signed = u64(bitcast<u32>(x)) << 32u; let field = max(size_f32(x) >> 23u, 1u);
  let usual = made(signed, u64(size_f32(x) - ((field - 1u) << 23u)), i32(field) - 150);
  return select(copysign_f64(select($NAN, $INFINITY, number_f32(x)), signed), usual, finite_f32(x));
}
fn f32_of_f64(x: u64) -> f32 {
  let size = select(0x7fc00000u, u32(nearest(digits(x), power(x), 23, 127)), number_f64(x));
  return bitcast<f32>(size | (u32(x >> 63u) << 31u));
}
fn i64_of_f64(x: u64) -> i64 {
  let e = clamp(power(x), -63, 63);
  return with_sign((digits(x) << u32(max(e, 0))) >> u32(max(-e, 0)), x);
}
fn u64_of_f64(x: u64) -> u64 { return bitcast<u64>(i64_of_f64(x)); }
fn i32_of_f64(x: u64) -> i32 { return i32(i64_of_f64(x)); }
fn u32_of_f64(x: u64) -> u32 { return u32(u64_of_f64(x)); }
"""

# Of the native functions, those that only look at bits or call others are right as they are.
SOFTWARE = functions(
    *(re.sub(r"\bf64\b", "u64", text) for text in NATIVE.values()),
    Template(_PARTS + _OPERATIONS).substitute({name: f"{n:#x}lu" for name, n in _BITS.items()}),
)
