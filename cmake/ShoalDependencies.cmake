# shoal_require(<package>) makes a third-party package's targets available.
macro(shoal_require package)
  find_package(${package} REQUIRED)
endmacro()
