# attn_add_kernel(name source [STATIC | SHARED] [REQUIRE_FUSION]
#                 [TARGET chip] [CPUS cpu...] [ENTRY function] [NAME name]
#                 [GRADIENT] [WRT argument...] [OF result...]
#                 [SCHEDULE file] [WEIGHTS file] [OPTIONS flag...] [DEPENDS file...])
#
# Makes the library `name` of a DSL program or a graph file, with the headers
# name.h and name.hpp. docs/cmake.md describes the arguments.

cmake_policy(VERSION 3.20)

function(attn_add_kernel name source)
  cmake_parse_arguments(PARSE_ARGV 2 ARG "STATIC;SHARED;REQUIRE_FUSION;GRADIENT"
                        "TARGET;ENTRY;NAME;SCHEDULE;WEIGHTS"
                        "CPUS;WRT;OF;OPTIONS;DEPENDS")
  if(ARG_UNPARSED_ARGUMENTS OR ARG_KEYWORDS_MISSING_VALUES)
    message(FATAL_ERROR "attn_add_kernel(${name}) does not understand: "
            ${ARG_UNPARSED_ARGUMENTS} ${ARG_KEYWORDS_MISSING_VALUES})
  endif()
  cmake_path(ABSOLUTE_PATH source NORMALIZE)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name}.attn)
  set(stem ${folder}/${name})
  file(MAKE_DIRECTORY ${folder})

  # Where exporters put a model's external weights.
  file(GLOB weights ${source}.data ${source}_data*)
  list(APPEND ARG_DEPENDS ${weights})

  set(graph ${source})
  if(source MATCHES "\\.(cpp|cc|cxx)$")
    add_executable(${name}_graph EXCLUDE_FROM_ALL ${source})
    target_link_libraries(${name}_graph PRIVATE Attn::DSL)
    # The program only prints, and a deep graph takes many steps to build.
    target_compile_options(${name}_graph PRIVATE -O0
      $<$<CXX_COMPILER_ID:Clang>:-fconstexpr-steps=100000000>
      $<$<CXX_COMPILER_ID:GNU>:-fconstexpr-ops-limit=1000000000>)
    set(graph ${stem}.mlir)
    add_custom_command(OUTPUT ${graph} COMMAND ${name}_graph > ${graph}
                       DEPENDS ${name}_graph VERBATIM)
  endif()

  # Two libraries may hold functions of one name, as two model.onnx do.
  set(flags --prefix=${name}_ ${ARG_OPTIONS})
  if(ARG_TARGET)
    list(APPEND flags --target=${ARG_TARGET})
  endif()
  if(ARG_CPUS)
    list(JOIN ARG_CPUS "," cpus)
    list(APPEND flags --mcpu=${cpus})
  endif()
  if(ARG_ENTRY)
    list(APPEND flags --entry=${ARG_ENTRY})
  endif()
  if(ARG_NAME)
    list(APPEND flags --name=${ARG_NAME})
  endif()
  if(ARG_SCHEDULE)
    cmake_path(ABSOLUTE_PATH ARG_SCHEDULE NORMALIZE)
    list(APPEND flags --schedule=${ARG_SCHEDULE})
    list(APPEND ARG_DEPENDS ${ARG_SCHEDULE})
  endif()
  if(ARG_WEIGHTS)
    cmake_path(ABSOLUTE_PATH ARG_WEIGHTS BASE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} NORMALIZE)
    cmake_path(GET ARG_WEIGHTS PARENT_PATH weightFolder)
    file(MAKE_DIRECTORY ${weightFolder})
    list(APPEND flags --weights=${ARG_WEIGHTS})
  endif()
  if(ARG_REQUIRE_FUSION)
    list(APPEND flags --require-fusion)
  endif()
  if(ARG_GRADIENT)
    list(APPEND flags --gradient)
  endif()
  list(TRANSFORM ARG_WRT PREPEND --wrt=)
  list(TRANSFORM ARG_OF PREPEND --of=)
  list(APPEND flags ${ARG_WRT} ${ARG_OF})
  if(CMAKE_CROSSCOMPILING)
    list(APPEND flags --mtriple=${CMAKE_SYSTEM_PROCESSOR}-linux-gnu)
  endif()
  add_custom_command(
    OUTPUT ${stem}.o ${stem}.h ${stem}.hpp ${ARG_WEIGHTS}
    COMMAND Attn::attn-compile ${graph} ${flags} -o ${stem}.o
    COMMAND Attn::attn-compile ${graph} ${flags} -o ${stem}.hpp
    DEPENDS ${graph} Attn::attn-compile ${ARG_DEPENDS}
    COMMENT "Compiling the kernels of ${name}"
    VERBATIM)

  set(kind)
  if(ARG_SHARED)
    set(kind SHARED)
  elseif(ARG_STATIC)
    set(kind STATIC)
  endif()
  add_library(${name} ${kind} ${stem}.o ${stem}.h ${stem}.hpp)
  # A header such as time.h must not hide the system's <time.h>.
  set(systemHeaders ${CMAKE_C_IMPLICIT_INCLUDE_DIRECTORIES}
                    ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
  list(TRANSFORM systemHeaders APPEND /${name}.h)
  file(GLOB namesakes ${systemHeaders})
  if(namesakes)
    target_compile_options(${name} INTERFACE $<BUILD_INTERFACE:-iquote${folder}>)
  else()
    target_include_directories(${name} PUBLIC $<BUILD_INTERFACE:${folder}>)
  endif()
  if(CMAKE_CXX_COMPILER_LOADED)
    set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
    target_link_libraries(${name} INTERFACE $<BUILD_INTERFACE:Attn::DSL>)
  else()
    set_target_properties(${name} PROPERTIES LINKER_LANGUAGE C)
  endif()
  target_link_libraries(${name} PRIVATE m ${CMAKE_DL_LIBS})
  if(NOT ARG_TARGET OR ARG_TARGET STREQUAL "cpu")
    target_link_libraries(${name} PRIVATE gomp)
    # OpenMP's idle threads outlive a call, so the library stays loaded.
    target_link_options(${name} PRIVATE LINKER:-z,nodelete)
  endif()
endfunction()
