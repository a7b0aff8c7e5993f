"""SIMD vector types, raw pointers and LLVM intrinsics for the kernels."""
