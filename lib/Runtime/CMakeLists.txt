# The runtime is never linked into the compiler. It is compiled to bitcode for
# each supported host, and lib/Driver links that into the kernels.
set(sources Call Cpu CpuFeatures Cuda CudaStatus Descriptors Float16 Overlap Threads
            WeightFile)

find_program(ATTN_CLANG clang HINTS ${LLVM_TOOLS_BINARY_DIR} NO_DEFAULT_PATH REQUIRED)
find_program(ATTN_LLVM_LINK llvm-link HINTS ${LLVM_TOOLS_BINARY_DIR} NO_DEFAULT_PATH REQUIRED)

foreach(architecture x86_64 aarch64)
  set(parts)
  foreach(source ${sources})
    set(part ${CMAKE_CURRENT_BINARY_DIR}/${source}.${architecture}.bc)
    add_custom_command(
      OUTPUT ${part}
      COMMAND ${ATTN_CLANG} --target=${architecture}-linux-gnu -std=c++20 -O2
              -Wall -Wextra -Wno-missing-field-initializers
              -ffreestanding -nostdlibinc -fno-exceptions -fno-rtti
              -fno-threadsafe-statics -fno-stack-protector -fno-ident -fPIC
              -fno-unroll-loops -fno-vectorize
              -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include
              -MD -MF ${part}.d -emit-llvm -c -o ${part}
              ${CMAKE_CURRENT_SOURCE_DIR}/${source}.cpp
      DEPFILE ${part}.d
      VERBATIM)
    list(APPEND parts ${part})
  endforeach()
  add_custom_command(
    OUTPUT ${architecture}.bc
    COMMAND ${ATTN_LLVM_LINK} -o ${architecture}.bc ${parts}
    DEPENDS ${parts}
    VERBATIM)
endforeach()
add_custom_target(AttnRuntime DEPENDS x86_64.bc aarch64.bc)
