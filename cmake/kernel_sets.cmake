# Compiles the kernel sets that OUTRIDER_KERNELS asks for, and lists them for native/dispatch.cpp.
#
#   all     every set of the architecture
#   needed  the sets that this processor runs. Only the fastest is fully optimised, and the others are spares
#   a list  such as avx2,portable

string(REPLACE "," ";" wanted_isas "${OUTRIDER_KERNELS}")
if(wanted_isas STREQUAL "")
  message(FATAL_ERROR "OUTRIDER_KERNELS is empty. Give all, needed, or names such as avx2,portable.")
elseif(wanted_isas STREQUAL "needed" AND CMAKE_CROSSCOMPILING)
  set(wanted_isas all)
elseif(wanted_isas STREQUAL "needed")
  try_run(status compiled "${PROJECT_BINARY_DIR}/print_isas" "${PROJECT_SOURCE_DIR}/cmake/print_isas.cpp"
          COMPILE_OUTPUT_VARIABLE log RUN_OUTPUT_VARIABLE wanted_isas)
  if(NOT compiled OR NOT status EQUAL 0)
    message(FATAL_ERROR "${log}\nThe processor could not be asked what it runs. Set OUTRIDER_KERNELS=all.")
  endif()
  list(GET wanted_isas 0 fastest_isa)
endif()

# Usage: add_kernel_set(NAME [COMPILER OPTION...]). The name's header is native/simd/NAME.h.
function(add_kernel_set name)
  string(REGEX REPLACE "_fused$" "" isa ${name})  # to users, the two portable sets are one
  set_property(GLOBAL APPEND PROPERTY known_isas ${isa})
  if(NOT wanted_isas STREQUAL "all" AND NOT isa IN_LIST wanted_isas)
    return()
  endif()

  add_library(kernels_${name} STATIC native/kernels/kernel_set.cpp)
  target_link_libraries(kernels_${name} PRIVATE settings)
  target_compile_definitions(kernels_${name} PRIVATE OUTRIDER_ISA=${name} OUTRIDER_ISA_HEADER="simd/${name}.h")
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${name})

  set(is_spare false)
  if(DEFINED fastest_isa AND NOT isa STREQUAL fastest_isa)
    set(is_spare true)
    target_compile_options(kernels_${name} PRIVATE -O1)
  endif()
  set_property(GLOBAL APPEND_STRING PROPERTY built_sets "OUTRIDER_BUILT(${name}, ${is_spare})\n")
endfunction()

# Adds two sets that have the same bits. The newer is left out if the compiler or the assembler does not know its
# INTRINSIC, a call on an `x` of that TYPE.
function(add_kernel_sets_alike older newer)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "HEADER;TYPE;INTRINSIC" "OPTIONS;NEWER_OPTIONS")
  set(newer_options ${arg_OPTIONS} ${arg_NEWER_OPTIONS})
  if(wanted_isas STREQUAL "all" OR newer IN_LIST wanted_isas)
    include(CheckCXXSourceCompiles)
    set(flags ${newer_options})
    if(MSVC)
      list(TRANSFORM flags PREPEND "/clang:")  # see windows.cmake
    endif()
    list(JOIN flags " " CMAKE_REQUIRED_FLAGS)
    check_cxx_source_compiles("#include <${arg_HEADER}>\n${arg_TYPE} x;\nint main() { x = ${arg_INTRINSIC}; }"
                              compiles_${newer})
    if(NOT compiles_${newer})
      message(WARNING "This compiler is too old for the ${newer} kernels. ${older} gives the same results.")
    endif()
  endif()

  if(DEFINED fastest_isa AND NOT compiles_${newer})
    list(REMOVE_ITEM wanted_isas ${newer})
    list(GET wanted_isas 0 fastest_isa)
    set(fastest_isa ${fastest_isa} PARENT_SCOPE)
  endif()
  set(wanted_isas ${wanted_isas} PARENT_SCOPE)

  add_kernel_set(${older} ${arg_OPTIONS})
  if(compiles_${newer} OR NOT DEFINED compiles_${newer})  # a set that is not wanted still has a known name
    add_kernel_set(${newer} ${newer_options})
  endif()
endfunction()

function(finish_kernel_sets)
  get_property(known_isas GLOBAL PROPERTY known_isas)
  list(REMOVE_DUPLICATES known_isas)
  foreach(isa IN LISTS wanted_isas)
    if(NOT wanted_isas STREQUAL "all" AND NOT isa IN_LIST known_isas)
      list(JOIN known_isas "," names)
      message(FATAL_ERROR "OUTRIDER_KERNELS names '${isa}'. Give all, needed, or some of: ${names}")
    endif()
  endforeach()

  get_property(built_sets GLOBAL PROPERTY built_sets)
  file(CONFIGURE OUTPUT generated/built_sets.inc CONTENT "${built_sets}")
  set_property(SOURCE native/dispatch.cpp APPEND PROPERTY INCLUDE_DIRECTORIES "${PROJECT_BINARY_DIR}/generated")
endfunction()
