cmake_minimum_required(VERSION 3.18)
project(hijax_qarray_cpu LANGUAGES CXX)

option(HIJAX_SANITIZE "Build with AddressSanitizer" OFF)
set(HIJAX_XLA_INCLUDE_DIR "" CACHE PATH "The folder holding xla/ffi/api (default: jaxlib's)")

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "hijax-qarray-cpu needs GCC or Clang, for their vector types.")
endif()

if(NOT HIJAX_XLA_INCLUDE_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
    OUTPUT_VARIABLE jaxlib_dir
    OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(HIJAX_XLA_INCLUDE_DIR "${jaxlib_dir}/include")
endif()
if(NOT EXISTS "${HIJAX_XLA_INCLUDE_DIR}/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "XLA's FFI headers are missing: install jaxlib in the build environment.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Werror=switch)
include_directories(csrc)

if(HIJAX_SANITIZE)
  add_compile_options(-fsanitize=address -fno-omit-frame-pointer -g1 -O1)
  add_link_options(-fsanitize=address)
  set(CMAKE_STRIP "")  # reports need the symbols
endif()

find_package(Threads REQUIRED)
add_library(kernels MODULE csrc/handler.cc csrc/isa.cc csrc/matmul.cc csrc/parallel.cc)
target_include_directories(kernels SYSTEM PRIVATE "${HIJAX_XLA_INCLUDE_DIR}")
target_link_libraries(kernels PRIVATE Threads::Threads)
set_target_properties(kernels PROPERTIES PREFIX "lib" SUFFIX ".so")

# Compiles the one kernel source for an instruction set. Further arguments are compiler flags.
function(add_instruction_set name)
  add_library(${name} OBJECT csrc/kernels/kernels.cc)
  target_compile_definitions(${name} PRIVATE HIJAX_ISA=${name}
                                             HIJAX_SIMD_HEADER="kernels/simd_${name}.h")
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(kernels PRIVATE ${name})
endfunction()

add_instruction_set(portable)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" HIJAX_X86)
if(HIJAX_X86)
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx2 -mfma -mavx512f)
endif()

install(TARGETS kernels LIBRARY DESTINATION hijax_qarray_cpu)
