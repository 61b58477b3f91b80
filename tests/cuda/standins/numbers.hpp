// The 16-bit formats, under the names of the PTX instructions that convert them.
#pragma once

inline float cvt_f32_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

inline unsigned short cvt_rn_f16_f32(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

inline float cvt_f32_bf16(unsigned short bits) { return __builtin_bit_cast(float, unsigned(bits) << 16); }

inline unsigned short cvt_rn_bf16_f32(float value) {
    unsigned bits = __builtin_bit_cast(unsigned, value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// What tensor cores keep of a factor.
inline float to_tf32(float value) { return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, value) & ~0u << 13); }
