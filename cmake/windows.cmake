# What each compiler needs on Windows: Clang, with either of its drivers, or MinGW's GCC.

if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  message(FATAL_ERROR
    "Outrider's kernels need vector extensions, which Microsoft's compiler lacks. Install a wheel, or build with Clang: "
    "add \"C++ Clang tools for Windows\" in the Visual Studio Installer, and set CMAKE_GENERATOR_TOOLSET=ClangCL.")
endif()

# Call it last: it rewrites the options of the targets so far.
function(adapt_to_windows)
  target_compile_definitions(settings INTERFACE NOMINMAX WIN32_LEAN_AND_MEAN)
  if(MINGW)
    target_link_options(_native PRIVATE -static)  # Python would not find MinGW's libraries
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC spills AVX vectors as if the stack were aligned for them, which here it is not.
    target_compile_options(settings INTERFACE -Wa,-muse-unaligned-vector-move)
  endif()

  if(MSVC)  # clang-cl ignores some of GCC's options, and misreads others, unless they have a prefix
    get_directory_property(targets BUILDSYSTEM_TARGETS)
    list(FILTER targets INCLUDE REGEX "^(settings|kernels_.*)$")
    foreach(target IN LISTS targets)
      foreach(property COMPILE_OPTIONS INTERFACE_COMPILE_OPTIONS)
        get_property(options TARGET ${target} PROPERTY ${property})
        list(TRANSFORM options REPLACE "^-(.*)$" "/clang:-\\1")
        set_property(TARGET ${target} PROPERTY ${property} ${options})
      endforeach()
    endforeach()
  endif()
endfunction()
