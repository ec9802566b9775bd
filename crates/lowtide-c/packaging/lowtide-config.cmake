# find_package(lowtide) gives lowtide::lowtide, the shared library, and lowtide::static where that is installed.
# Paths are relative to this file, so the prefix may be moved.

get_filename_component(_lowtide_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." REALPATH)

if(NOT TARGET lowtide::lowtide)
  add_library(lowtide::lowtide SHARED IMPORTED)
  set_target_properties(lowtide::lowtide PROPERTIES
    IMPORTED_LOCATION "${_lowtide_prefix}/lib/liblowtide.so.@VERSION@"
    IMPORTED_SONAME "@SONAME@"
    INTERFACE_INCLUDE_DIRECTORIES "${_lowtide_prefix}/include")
endif()

if(NOT TARGET lowtide::static AND EXISTS "${_lowtide_prefix}/lib/liblowtide.a")
  add_library(lowtide::static STATIC IMPORTED)
  set_target_properties(lowtide::static PROPERTIES
    IMPORTED_LOCATION "${_lowtide_prefix}/lib/liblowtide.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_lowtide_prefix}/include")
  set_property(TARGET lowtide::static PROPERTY INTERFACE_LINK_LIBRARIES @SYSTEM_LIBRARIES@)
endif()

unset(_lowtide_prefix)
