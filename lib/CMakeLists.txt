add_subdirectory(Codegen)
add_subdirectory(Driver)
add_subdirectory(Pipelines)
add_subdirectory(Runtime)
